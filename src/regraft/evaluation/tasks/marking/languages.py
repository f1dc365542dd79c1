"""What marking knows of languages: how to tell them apart, and what each one joins to a word."""

import regex

# Common words that few other languages have.
_TELLTALES = {
    "en": "the is are was were of and it this that what which who how many there has have with does not you they",
    "de": "der die das ist sind und nicht ein eine wie welche viele hat es im zu mit von beträgt lautet antwort wer",
    "nl": "het een zijn van niet hoeveel wat welke antwoord heeft er",
    "fr": "le les est sont et une pas quel quelle combien dans des du réponse il y",
    "es": "el los las son cuál cuántos cuántas qué hay respuesta tiene y es del",
    "pt": "é são não uma qual quantos quantas os resposta tem há ele ela fica",
    "it": "è sono il gli della di che quanti quale risposta",
    "tr": "bir ve bu için değil nedir nerede kaç hangi cevap",
    "fi": "ja ei mikä missä kuinka ovat vastaus hän se",
    "hu": "az és nem hol hány melyik válasz egy",
}
_TELLTALE_WORDS = {language: set(words.split()) for language, words in _TELLTALES.items()}
_TELLTALE_LETTERS = {"tr": "[ığşİ]", "de": "ß", "hu": "[őű]", "pt": "[ãõ]", "es": "[ñ¿]", "ru": r"\p{Cyrillic}"}
_SAMPLE = 2000  # characters

UNKNOWN = ""
SPELL_NUMBERS = ("en", "de", "nl", "fr", "es", "pt", "it")  # those whose number words `text2num` reads

# These patterns are of folded text, so Latin letters have no accents.
_CLITICS = regex.compile("[وف]?(?:[بكل]?(?:ال)?|لل)|ו?(?:ש|כש)?[בכלמ]?ה?")
_KOREAN = (
    "(?:들|님|씨|(?:특별|광역)?시)?(?:에서|에게|한테|께서|에|으로|로|부터|까지|보다|처럼|와|과|이랑|랑|하고|의|만)?"
    "(?:은|는|이|가|을|를|도|의|서|써|부터|입니다|이?(?:다|며|고|나|야|요|죠|지만|라고|라는|란)|인|인데|임|"
    "이에요|예요|(?:이었|였)(?:다|습니다|어요))?"
)
_RUSSIAN = "[аяуюеыиой]|[ое][мйв]|[ая](?:м|х|ми)|[ыи][йехм]|ая|ую|[ое]го|[ое]му"
_ANY_LANGUAGE = regex.compile(
    rf"{_KOREAN}|{_RUSSIAN}|ها?|هم|نا|[\p{{Bengali}}\p{{Tamil}}\p{{Telugu}}\p{{Kannada}}]{{1,6}}"
)
_ENDINGS = {
    "tr": "(?:l[ae]r)?(?:[sy]?[iu]|[iu]?[mn](?:[iu]z)?)?(?:n?[dt][ae](?:n|ki)?|[yn]?[aeiu]|n?[iu]n|y?l[ae])?"
    "(?:[dt][iu]r|y?[dt][iu])?",
    "fi": "i?(?:n|t|a|ta|na|ssa|sta|lla|lta|lle|ksi|[aeiou]n)",
    "hu": "[aeo]?[ktn]|b[ae]n?|[btr]ol|r[ae]|n[ae][kl]|h[eo]z|v[ae]l|ig",
    "de": "e?[sn]|e",
    "nl": "s|en",
    UNKNOWN: "[dt][ae]n?|(?:[dt][ae])?[dt][iu]r|l[ae]r|ssa|sta|lla|b[ae]n",
}
_SOFTENED = {"p": "b", "t": "d", "k": "g"}  # Turkish, before a vowel
_SHORTEST_PART = 4  # letters of either part of a compound: "Preis" does not hold "Eis"
_NOT_A_PART = regex.compile("nicht|niet|.*(?:reich|furt|land|burg|berg|dorf|frei|isch|lich|los)(?:e[mnrs]?)?")


def language_of(*texts: str) -> str:
    """The language of the first of these texts that shows one."""
    for text in texts:
        sample = text[:_SAMPLE]
        words = regex.findall(r"\w+", sample.lower())
        votes = {language: sum(word in known for word in words) for language, known in _TELLTALE_WORDS.items()}
        for language, letters in _TELLTALE_LETTERS.items():
            votes[language] = votes.get(language, 0) + bool(regex.search(letters, sample))
        if any(votes.values()):
            return max(votes, key=votes.__getitem__)
    return UNKNOWN


def has_decimal_comma(language: str) -> bool:
    return language not in ("en", UNKNOWN)


def stems(letters: str, language: str) -> list[str]:
    """The forms that a phrase may take before an ending, or after an Arabic clitic."""
    if letters.startswith("ال") and len(letters) > 4:
        return [letters[2:]]
    if language == "tr" and letters[-1] in _SOFTENED:
        return [letters, letters[:-1] + _SOFTENED[letters[-1]]]
    if regex.search(r"\p{Cyrillic}{3}[аяоеьы]$", letters[-4:]):
        return [letters, letters[:-1]]
    return [letters]


def may_join(before: str, stem: str, after: str, language: str) -> bool:
    """Whether a word that has these letters around `stem` still names the same thing."""
    if language in ("de", "nl") and len(stem) >= _SHORTEST_PART and not (before and after):
        other = before or after
        if len(other) >= _SHORTEST_PART and other.isalpha() and not _NOT_A_PART.fullmatch(other):
            return True
    if not _CLITICS.fullmatch(before):
        return False
    inflects = language in _ENDINGS and len(stem) > (1 if language == "tr" else 2) and stem[-1].isalpha()
    return bool(_ANY_LANGUAGE.fullmatch(after) or (inflects and regex.fullmatch(_ENDINGS[language], after)))
