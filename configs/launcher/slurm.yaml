# @package _global_
# Runs a sweep as a Slurm job array. A job that is pre-empted or times out is requeued, and resumes.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    partition: null
    gpus_per_node: 1  # null on a cluster without GPUs
    cpus_per_task: 4
    mem_gb: 32
    timeout_min: 240
    signal_delay_s: 120  # a job requeues itself this long before timeout_min
    max_num_timeout: 10  # the maximum number of requeues after a timeout
    array_parallelism: 16
    submitit_folder: ${hydra.sweep.dir}
    stderr_to_stdout: true
    additional_parameters:
      requeue: true  # with JobRequeue=0, Slurm requeues only jobs that request it
    setup:
      # In Slurm 22.05, srun does not inherit --cpus-per-task from sbatch.
      - export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
      # Without CPU binding, torch would start one thread for each core of the node.
      - export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
