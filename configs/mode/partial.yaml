# @package _global_
mode: partial
