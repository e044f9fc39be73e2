"""Word lists for parsing normalized replies, as regular expressions.

A class in a sentence counts only in an affirmative construction listed here. A reply in an unlisted language
therefore counts only as a bare class, as `key: class` or as JSON, whatever words it negates with.
"""

import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces between words; Hangul attaches particles to them.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
CLASS = "\ue000"  # replaces each mention of a class, so that no pattern matches the words of a class name


def join_words(words: str) -> str:
    """A pattern for any whitespace-separated entry of `words`, as whole words. `_` stands for a space."""
    entries = [entry.replace("_", " ") for entry in unicodedata.normalize("NFKC", words).split()]
    unspaced = [entry for entry in entries if re.search(f"[{UNSPACED_SCRIPTS}]", entry)]
    spaced = "|".join(entry for entry in entries if entry not in unspaced)
    return "(?:" + "|".join([rf"(?<!\w)(?:{spaced})(?!\w)", *unspaced]) + ")"


# Words that are frequent in any sentence: the token "The" is no evidence for "theft", nor "I" for "invoice".
STOP_WORD = join_words("""
    a an and answer are as at based be but by can do for from he here how i if in is it its let my neither no
    none not of oh ok on one or other so sure that the there these they this to we well what with you your
""")

# The first word, or the prefix, of a class name that negates the rest of the name.
NEGATION_WORDS = ("not", "non", "no", "kein", "keine", "nicht", "pas", "não", "niet", "geen", "не", "غير")
NEGATION_PREFIXES = ("un", "in", "im", "ir", "il", "dis", "不", "非", "无", "無", "未", "비", "ไม่")

# Any of these in a clause negates a class in that clause.
NEGATOR = join_words(rf"""
    not non no(?!\s*[,!]) never neither nor none nothing nobody without cannot \w+n't isnt doesnt dont arent
    wasnt cant wont hardly barely scarcely unlikely unrelated irrelevant unlike except excluding excluded?
    doubt doubtful lacks? lacking absence absent devoid zero opposite than instead_of opposed_to far_from
    free_of free_from anything_but less least worst rules?_out ruled_out ruling_out rejected eliminated?
    fails?_to mistaken disguised posing pretend\w* untrue n/a anti un(?=-) (?:wrong|incorrect|mistake)_to
    (?:wrong|incorrect|false)_(?:label|answer|category|class|option)
    nicht kein\w* nie niemals weder ohne kaum statt ne n'\w+ pas aucune? jamais sans ni nunca ning[uú]n\w*
    sin nada tampoco não nao nem nenhum\w* sem nessun\w* senza niet geen nooit inte ej ingen ikke ekki ei
    není nu nincs değil\w* yok bukan tidak không chẳng hindi δεν όχι не нет ні ни без вряд немає
    ليس\w* لا غير لم نیست לא אינ[וה] אין नहीं नही गैर নয় ไม่
    不(?![错錯过過]) 非(?!常) 没 沒 无 無 未 否 排除 难说 难以 ない なく ません 以外
    아니 아닙 아님 아닌 아닐 않 없 비(?={CLASS})
""")
# One of these directly before "spam", or with only fillers between, states the class "not spam".
DIRECT_NEGATOR = join_words(r"not no non un(?=-) \w+n't nicht kein\w* pas não niet geen не 不 非 没有 ليس ไม่")
NEGATION_FILLER = join_words("""
    a an any be to look seem appear sound like considered classified as contain really at_all
    es é è du de un является 是 太 属于 ใช่
""")
# These negate the remainder of their sentence, across commas.
NEGATED_BELIEF = join_words(r"""
    (?:not|\w+n't|never)_(?:\w+ly_)?(?:think|believe|say) (?:glaube|denke)_nicht (?:pense|crois)_pas
    no_creo não_acho non_credo не_думаю
""")
# What a negator after a class refers to if it rejects that class: "billing: not relevant".
APPLICABILITY = join_words("""
    really quite at_all here so way apply applicable relevant fit match likely detected found present
    mentioned correct right one the case a good_(?:fit|match|label|choice|answer)
""")
# Phrases that contain a negator or a hedge, and affirm.
AFFIRMATIVE_IDIOM = join_words(r"""
    no_doubt without_(?:a_|any_)?doubt no_question nothing_but sans_(?:aucun_)?doute sin_duda ohne_zweifel
    (?:could|may|might)(?=_(?:best_)?be_(?:best_)?(?:classif|categori|label)) if_i_had_to_\w+ 毫?无疑问? 無疑
    (?:of|from|among|given|on)_(?:all_)?(?:the|these)_(?:\w+_)?(?:options|categories|labels|classes)
""")
HEDGE = join_words(r"""
    if whether unless either could might may maybe perhaps possibly possible although though while despite
    at_first first_(?:guess|thought|impression|instinct) initial(?:ly)? previous(?:ly)? tempt\w+ suppose
    assuming claims thinks believes alternative(?:ly|s)? otherwise runner.?up second(?:ary)? example e\.g
    candidates? options categories labels classes both partly unclear unsure uncertain few
    (?<!a_)little seldom almost(?!_certainly) only(?=_(?:look|seem|sound|appear))
    vielleicht könnte ob peut-être pourrait quizás? tal_vez podría talvez forse возможно может если ли
    可能 也许 或许 如果 吗 嗎 かも ですか
""")
# Verbs after which a that-clause is asserted: "I think that it is spam", not "I deny that it is spam".
ASSERTING_VERB = join_words("""
    think believe say conclude clear evident obvious likely seems appears suggests? suggesting indicates?
    indicating implies means shows? confident sure determined? creo diría pense crois acho denke glaube думаю
""")
# Words after which an infinitive or a gerund is asserted: "seems to be spam", not "too polite to be spam".
ASSERTING_GOVERNOR = join_words("""
    seems? appears? looks? likely going ha(?:ve|s) needs? ought safe fair best reasonable appropriate inclined
    considered judged determined found like wants? recommend suggest am m be
""")
# Words in -ly that keep a statement affirmative. Any other may negate it: "wrongly flagged as spam".
AFFIRMATIVE_ADVERB = join_words("""
    likely probably clearly definitely certainly obviously evidently undoubtedly surely absolutely really
    truly actually mostly mainly primarily largely generally predominantly essentially basically fundamentally
    ultimately finally simply purely only entirely completely totally strongly highly extremely overwhelmingly
    fairly slightly mildly moderately relatively directly explicitly specifically unambiguously accurately
    appropriately correctly properly safely confidently reasonably typically consequently accordingly
    decidedly undeniably distinctly unmistakably plainly solely daily weekly monthly yearly reply
""")
_INABILITY = join_words("cannot can't can_not (?:unable|not_possible|impossible|no_way|hard|difficult)_to")
_ANSWERING_VERB = join_words("tell say know decide determine classify answer be_determined help assist")
_IGNORANCE = join_words("(?:do_not|don't)_know not_sure no_idea")
REFUSAL = f"(?:{_INABILITY} {_ANSWERING_VERB}|{_IGNORANCE})"
# At the start of a clause, these withdraw what precedes them.
CORRECTION = join_words(r"""
    wait(?=\s*[,.!:—-]|_no|_actually|$) actually correction corrected revised on_second_thoughts?
    on_reflection (?:up)?on_closer_\w+ scratch_that i_meant? hold_on let_me_(?:reconsider|rethink) oops
    sorry(?=,) just_kidding 等等 不对 warte attendez espera
""")
CONTRAST = join_words("but however yet or rather instead better as_well_as sondern aber mais pero но 但 而是")
CONJUNCTION = join_words(r"""
    (?<!anything_)but so therefore thus hence because since however(?!,) which making sondern aber also daher
    weil mais donc car pero sino porque mas quindi perché но а поэтому потому 而是 但是? 所以 因此 因为 ので
""")
COORDINATOR = join_words("""
    or and nor to vs versus as_well_as oder und ou et o y e или и 或者? 还是 和 か または と 또는
""")
SUBJECT = join_words("this it its that(?='s|_is) the i we my das dies es c'est il esto это 这 這 これ")

# Keys under which a reply declares its answer, and keys that do so only in the absence of the former.
PRIMARY_KEY = join_words("""
    answer label category class classification choice option prediction verdict decision conclusion
    antwort kategorie réponse catégorie respuesta categoría etiqueta resposta categoria risposta ответ
    категория метка класс 答案 类别 類別 分类 分類 标签 回答 答え カテゴリー? ラベル 정답 답변 분류
""")
SECONDARY_KEY = join_words("""
    result output response rating score sentiment intent topic type kind tag tone emotion priority team
    department fit match bewertung note оценка 评分 情感 结果 結果 評価
""")
NON_ANSWER_KEY = join_words(r"""
    reason\w* rationale explanation justification analysis thoughts? thinking evidence confidence certainty
    probability keywords? mention\w* text input quote step considered other id index count subject error
""")

# The word before a class in an affirmative sentence, and the words that may come between the two.
COPULA = join_words(r"""
    is are be \w+'s seems? appears? (?:looks?|sounds?|seems?|reads?)_like ist sind wäre lautet est es é è är
    er jest adalah là είναι это является 是 为 為 属于 屬於 は 은 는 คือ เป็น
""")
CLASSIFYING_VERB = join_words(r"""
    (?:classif|categori|label|tag|mark|rate|flag|file|count|qualif)\w*(?:_[\w']+){0,4}_(?:as|under)
    (?:belongs?|falls?|fits?|goes|should_go|put|place|assign\w*|rout(?:e[ds]?|ing))(?:_[\w']+){0,3}_(?:to|in|into|under)
    (?:go|going)_with choose chose pick select say guess labell?ed leans?(?:_towards?)? deserves
    (?:rate|give|call|label|consider|makes?|making)_(?:it|this)(?:_review|_ticket|_text|_message)?
    handelt_(?:es_)?sich_um gehört_(?:zur?|in) s'agit_d(?:e|'une?) se_trata_de trata-se_de pertenece_a
    относится_к 选择? 選
""")
DESCRIBING_VERB = join_words("""
    about concerns? concerning regarding (?:relates?|related|pertains?|refers?|points?)_to involves?
    describes? describing reports? reporting expresses expressing conveys? indicates? suggests? shows? has
    contains? fits matches represents? (?:asks?|asking)_for (?:deals?|issue|problem)_with 关于 涉及 表达了?
""")
MODIFIER = join_words(r"""
    a an the most best very quite rather somewhat just more overall (?!unlikely)\w+ly clear classic typical
    solid strong obvious simple legitimate case_of category class label option of indeed still also
    eine?[nmr]? eindeutig kategorie une? una um uma la le el de du der die problema problème categoría
    catégorie 一个 一条 一封 一 個 个
""")
INTERJECTION = join_words(
    "ok okay sure well yes yeah no sorry alright hmm+ oh then instead i_think i_believe"
)
# A noun after a class that leaves the class as the subject of the phrase: "billing issue", "4 stars".
HEAD_NOUN = join_words(r"""
    issues? problems? questions? quer(?:y|ies) inquiry enquiry requests? tickets? messages? e?-?mails?
    reviews? category class label sentiment tone opinion topic related reports? complaint matter concern
    content comment news article text one stars? points? team department error dispute overall here then
    it_is priority to_me です だ である でした 입니다 이다 적 है 的 类别? 问题 情绪 情感 分 星
    sterne? étoiles? estrellas?
""")
# The start of an explanation or a qualifier after a class.
EXPLANATION = join_words(r"""
    because since as due given based considering for with in that which where about regarding of_(?:the|this)
    on_(?:a|the)_scale weil da denn car parce porque perché потому так 因为
""")

NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
