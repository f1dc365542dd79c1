"""The parts of a reply that count: what follows its reasoning, and the answer that it states."""

import regex

from regraft.data.documents import after_trace

# The markers of traces that a prompt can ask for, and those of gpt-oss and Gemma.
_TAGS = "think|thinking|thought|reasoning|scratchpad"
_CLOSING = regex.compile(
    rf"(?ir)</(?:{_TAGS})>|<\|end_of_thought\|>|<channel\|>|<\|channel\|>final<\|message\|>"
    r"|<\|end\|><\|start\|>assistant"
)
_OPENING = regex.compile(rf"(?i)<(?:{_TAGS})>|<\|begin_of_thought\|>|<\|channel>thought|<\|channel\|>analysis")
_NEXT_QUESTION = regex.compile(r"\n(?:Question|Q): ")  # with which a base model goes on
_STATEMENT = regex.compile(
    r"(?ir)(?:<answer>|(?<!#)####(?= *[-−$]?\d[\d,.]* *(?:\n|$))"
    r"|\b(?:answer|verdict|label|classification|correct (?:option|choice)|antwort|réponse|respuesta|resposta|cevap)"
    r"[*\"]{0,2}(?: ?:| (?:is|would be|should be|must be|ist|lautet|est|es|é)\b:?)|答案[是为:：]|答えは|正解は|정답은)"
    r"(?! (?:not|based|in|found|from|derived|given|supported|correct|right|wrong|incorrect|because|as)\b)"
)
_SENTENCE_END = regex.compile(r"\n|</answer>|。|(?<!\b(?:\p{L}|Mr|Mrs|Dr|St|No|approx))[.!?]\*{0,2} (?=\p{Lu})")
_BRACE = regex.compile(r"[{}]")


def after_reasoning(reply: str) -> str:
    """What follows any reasoning trace: nothing, if the reply ran out of tokens while still thinking."""
    reply = after_trace(reply)
    if closing := _CLOSING.search(reply):
        reply = reply[closing.end() :]
    reply = _OPENING.split(reply, maxsplit=1)[0].strip()
    return _NEXT_QUESTION.split(reply, maxsplit=1)[0]


def boxed(text: str) -> str | None:
    r"""What the last \boxed{} holds."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in _BRACE.finditer(rest if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()]
    return None


def stated(reply: str) -> str | None:
    """The last box, or else the rest of the last sentence with words such as "the answer is"."""
    if (box := boxed(reply)) is not None:
        return box
    if statement := _STATEMENT.search(reply):
        return _SENTENCE_END.split(reply[statement.end() :].lstrip("*\n :"), maxsplit=1)[0] or None
    return None


def sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text)
