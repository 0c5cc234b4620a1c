"""Detects whether the text around a lettered question requests anything but one option's letter.

Missing a request makes it unanswerable, while a false positive only lets the model generate the letter.
So each clause after the list must be recognized as harmless. The text before the question is often a passage
or a transcript, so it counts only if it is about the reply or about the question itself.
"""

import re

from vabs_fast.parsing.noun_phrases import AUXILIARIES, FUNCTION_WORDS, QUESTION_WORDS, split_words

_REPLY_VERBS = split_words("answer reply respond give provide output return write put say print type enter")
_SELECTION_VERBS = split_words("select choose pick")
_GENERATION_VERBS = split_words(
    "explain justify elaborate describe discuss summarize summarise translate rewrite rephrase paraphrase "
    "list rate rank transcribe draw"
)
# These direct the model's attention, and request no output.
_GUIDANCE_VERBS = split_words(
    "look see watch observe examine inspect study consider focus pay note notice ignore assume suppose "
    "rely use refer zoom think"
)
_CHOICE_NOUNS = split_words("answer answers option options choice choices letter letters alternative one")
# An instruction with only these words asks for no more than a choice.
_CHOICE_WORDS = split_words(
    "best correct most appropriate likely suitable accurate final single only nothing else no capital "
    "uppercase corresponding corresponds following provided listed available multiple question questions "
    "briefly brief short concise concisely direct carefully solve determine decide identify assistant "
    "response image images picture photo video frames using key follows thanks thank wisely unsure "
    "make guess character read passage context instructions"
).union(FUNCTION_WORDS - {"why", "how", "each", "not"}, _REPLY_VERBS, _SELECTION_VERBS, _CHOICE_NOUNS)

_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?:])[\"'\u201d]?\s+|\n|(?<=[.!?])(?=[^\x00-\x7f])")
_CLAUSE_BOUNDARY = re.compile(r"[,;]|\b(?:and|then|but)\b")
_PREAMBLE = re.compile(
    r"(?:\W|\d|(?:please|kindly|only|just|first|next|now|also|finally|instead|directly|briefly|carefully"
    r"|always|let'?s|help me|(?:can|could|would|will) you|you (?:must|should|(?:only )?(?:need|have|are) to)"
    r"|i (?:want|need|would like) you to|your (?:task|job|goal) is to|(?:try|make sure|remember) to)\b)*+"
)
_REPLY_SUBJECT = re.compile(
    r"(?:your|the) (?:final )?(?:answer|response|reply|output) (?=should|must|has to)"
)
_SOURCE_PHRASE = re.compile(r"\b(?:based on|according to|about)\b.*")
_NEGATED_CHOICE = re.compile(
    r"\b(?:do not|don't|without|instead of|rather than) (?:answer|choos|select|pick|solv)(?:e|ing)?\b"
    r"(?! (?:with|in|more|multiple|anything)\b)"
)
_NEGATED_PHRASE = re.compile(
    r"\b(?:do not|don't|never|without|no(?= \w))\b[^,;]*|(?:不要|无需|不需要|不用)[^,;]*"
)
# A structured reply or a rationale, in any grammatical position.
_REPLY_FORMAT = re.compile(
    r"\b(?:in|as|into|a|valid) (?:json|xml|yaml)\b|json ?(?:format|object|output|格式)|```|\\boxed|</\w+>"
    r"|<(?:answer|think\w*)>|\{\s?\"|step[- ]by[- ]step|chain[- ]of[- ]thought|\b(?:in|the) format\b"
    r"|\byour (?:reason(?:ing|s)?|rationale|thinking|thoughts?|work|confidence)\b|\bgive (?:a )?reasons?\b"
    r"|\breasoning(?: process| first|$)|\b(?:explanation|justification)\b|\byes(?: or |/)no\b"
    r"|\b(?:read|note|jot|write|point|spell|call) (?:out|aloud|off|back|down)\b"
    r"|解释|理由|推理过程|翻译|最终答案|是或否"
)
# After the list, these describe the reply even in a statement or beside a request for the letter.
_REPLY_CONTENT = re.compile(
    r"\b(?:json|why|reasons?|think|confidence|probabilit\w+|description|brackets|parentheses|tags?|bold)\b"
)
# As a whole clause beside the question, each of these describes the reply: "In one sentence, what is it?"
_REPLY_MANNER = re.compile(
    r"(?:in|as|with|us(?:e|ing)) (?:\w+ ){0,3}(?:words?|sentences?|paragraphs?|detail|bullet points|reasons)"
    r"|(?:\w+ ){0,2}(?:json|xml|yaml|csv|markdown)(?: \w+)?"
    r"|as an? (?:\w+ )?(?:list|table|number|percentage)|yes or no|true or false|why(?: not)?|how do you know"
    r"|in (?:english|french|german|spanish|italian|portuguese|dutch|russian|arabic|hindi|chinese|japanese"
    r"|korean)"
)
# A verb and the start of its object, which the end of an option seldom is: "give a box".
_COMMAND = re.compile(r"(\w+) (?:an?|the|me|its?|each|all|every|your|out|how|what|which|whether|why)\b")
_ADDITIVE = re.compile(r"^\W*(?:(?:and|i) )?(?:also|plus|additionally|in addition)\b|\b(?:too|as well)\W*$")
_LOCATION_OUTPUT = re.compile(r"\b(?:bounding box|box around|coordinates)\b")
_CHINESE_CHOICE = re.compile("选项|選項|字母|选择|選擇|答案")
_QUESTION_REFERENCE = re.compile(r"\b(?:question|options|choices|look for)\b")
_LABEL_AFTER_QUESTION = re.compile(r"\?\s+(?:question|q):", re.IGNORECASE)


def has_other_request(before: str, after: str, entry_suffix: str, ends_in_stem: bool) -> bool:
    """Return whether a prompt asks for something other than the letter of one entry of its list.

    `before` is the text before the list, `after` the text after it, and `entry_suffix` the end of the last
    entry from its separator on, which may be either part of that entry or an instruction. If `ends_in_stem`,
    the last sentence of `before` is the lettered question.
    """
    leading, trailing = _split_sentences(before), _split_sentences(after)
    question = "" if ends_in_stem else _pop_question(leading, -1) or _pop_question(trailing, 0)
    if not question and leading:
        question = leading.pop()
    is_command = _starts_with_command(entry_suffix)
    return (
        _has_embedded_request(question)
        or any(_is_request(sentence, is_strict=True) for sentence in trailing)
        or any(_is_request(sentence, is_strict=is_command) for sentence in _split_sentences(entry_suffix))
        or any(_is_request(sentence, is_strict=False) for sentence in leading)
        or bool(_LABEL_AFTER_QUESTION.search(before) and not trailing)
    )


def _has_embedded_request(question: str) -> bool:
    """Check the question's own sentence, as in "In JSON, what colour is the van, and why?".

    Its interrogative clause is exempt: "Which explanation fits?" requests no explanation.
    """
    clauses = list(map(_strip_clause, _CLAUSE_BOUNDARY.split(question.replace("(", ","))))
    first_words = [clause.partition(" ")[0] for clause in clauses]
    if re.search(r"\b(?:in|as) json\b|\btell me why\b", question):
        return True
    if first_words[0] in _GENERATION_VERBS and _COMMAND.match(clauses[0]):
        return True
    interrogatives = (index for index, word in enumerate(first_words) if word in QUESTION_WORDS | AUXILIARIES)
    del clauses[next(interrogatives, -1)]
    return any(
        _REPLY_MANNER.fullmatch(clause)
        or _REPLY_FORMAT.match(clause)
        or (_COMMAND.match(clause) and _is_request(clause, is_strict=False))
        for clause in clauses
    )


def _starts_with_command(entry_suffix: str) -> bool:
    """After a comma or "and", most verbs continue the option: "Stop, and open the door"."""
    text = entry_suffix.lower()
    if _ADDITIVE.search(text) or _LOCATION_OUTPUT.search(text):
        return True
    clause = _strip_clause(re.sub(r"^\W*(?:and|then)\b", "", text))
    has_object, has_reply_verb = bool(_COMMAND.match(clause)), clause.partition(" ")[0] in _REPLY_VERBS
    is_continuation = text.lstrip().startswith((",", "and"))
    return (has_object and has_reply_verb) if is_continuation else (has_object or has_reply_verb)


def _strip_clause(clause: str) -> str:
    return _PREAMBLE.sub("", clause, count=1).rstrip(" ?.!:)")


def _split_sentences(text: str) -> list[str]:
    sentences = _SENTENCE_BOUNDARY.split(text.lower().replace("\u2019", "'"))
    return [" ".join(sentence.split()) for sentence in sentences if sentence.strip()]


def _pop_question(sentences: list[str], ordinal_index: int) -> str:
    """Remove and return the first or last question of `sentences`, or return "" if there is none."""
    indices = [index for index, sentence in enumerate(sentences) if sentence.rstrip("\"')*").endswith("?")]
    return sentences.pop(indices[ordinal_index]) if indices else ""


def _is_request(sentence: str, is_strict: bool) -> bool:
    """If `is_strict`, an unrecognized sentence is a request. Otherwise it is context."""
    if _NEGATED_CHOICE.search(sentence):
        return True
    sentence = _NEGATED_PHRASE.sub("", sentence).strip()
    if _REPLY_FORMAT.search(sentence) or (is_strict and _REPLY_CONTENT.search(sentence)):
        return True
    if _has_only_choice_words(sentence) or _CHINESE_CHOICE.search(sentence):
        return False
    stripped = _strip_clause(sentence)
    if _REPLY_MANNER.fullmatch(stripped) or (is_strict and _LOCATION_OUTPUT.search(sentence)):
        return True
    if _ADDITIVE.search(sentence) and (is_strict or _COMMAND.match(stripped)):
        return True
    is_relevant = is_strict or bool(_QUESTION_REFERENCE.search(sentence))
    if sentence.endswith("?"):
        return is_relevant
    for clause in _CLAUSE_BOUNDARY.split(sentence):
        clause = _REPLY_SUBJECT.sub("answer ", _PREAMBLE.sub("", clause, count=1))
        if _has_only_choice_words(clause):
            continue
        verb, *words = re.findall(r"\w+", clause)
        if verb in _GENERATION_VERBS or (is_strict and verb in QUESTION_WORDS - {"when", "where", "which"}):
            return True
        if verb in _SELECTION_VERBS:
            is_single = {"all", "every", "two", "three"}.isdisjoint(words[:2])
            if not is_single or (is_strict and _CHOICE_NOUNS.isdisjoint(words)):
                return True
        elif verb in _REPLY_VERBS:
            if "letter" not in words and (is_relevant or verb in ("answer", "reply", "respond", "output")):
                return True
        elif verb not in _GUIDANCE_VERBS and is_relevant and _is_imperative(verb, words):
            return True
    return False


def _has_only_choice_words(text: str) -> bool:
    words = re.findall(r"\w{2,}", _SOURCE_PHRASE.sub("", text))
    return _CHOICE_WORDS.issuperset(words)


def _is_imperative(first_word: str, words: list[str]) -> bool:
    """An imperative starts with an uninflected content word that is not the subject of an auxiliary."""
    if first_word in FUNCTION_WORDS or first_word.endswith(("ed", "ing")) or first_word in ("hint", "all"):
        return False
    return not words or words[0] in FUNCTION_WORDS - AUXILIARIES or AUXILIARIES.isdisjoint(words)
