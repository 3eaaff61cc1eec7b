"""Rewards for answers in words: SQuAD's F1, and multiple choice."""

import collections
import re
import string
from typing import Any

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])
# In order of trust. A small letter counts only where no word follows it, or "the answer is a gas" would choose A.
_LETTER = r"[\s*_(\[$]*(?:\\text\w*\{)?\(?\b([A-Z]\b|[a-z]\b(?! *\w))"
_CHOICES = (
    rf"\\boxed\{{{_LETTER}",
    rf"(?i:answer)[\s*]*(?i:is)?[\s*]*:?\s*(?i:option|choice)?{_LETTER}",
    r"\b([A-Z])[)*]* (?i:is (?:the )?correct)",
    rf"(?i:option|choice)\b\s*(?i:is)?:?{_LETTER}",
    r"\b(?!I [a-z]|I'|A [a-z]{3})([A-Z])\b",
)


def f1(response: str, label: str | float) -> float:
    said, wanted = (
        re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
        for text in (response, str(label))
    )
    if said != wanted and (said in _ALL_OR_NOTHING or wanted in _ALL_OR_NOTHING):
        return 0.0
    shared = (collections.Counter(said) & collections.Counter(wanted)).total()
    return 2 * shared / (len(said) + len(wanted)) if shared else 0.0


def multiple_choice(response: str, label: Any, metadata: dict[str, Any]) -> float:
    """By the letter that the response chooses, or if it gives none, by the answer's text."""
    listed = metadata.get("choices") or []
    choices = [_plain(choice) for choice in (listed.values() if isinstance(listed, dict) else listed)]
    letters = [
        str(each).upper() for each in metadata.get("valid_letters") or string.ascii_uppercase[: len(choices) or 10]
    ]
    right, text = _right_letter(label, metadata, letters, choices), response.rpartition("</think>")[2]
    for pattern in _CHOICES if right else ():
        if chosen := [letter.upper() for letter in re.findall(pattern, text) if letter.upper() in letters]:
            return float(chosen[-1] == right)
    answers = [metadata.get("correct_answer"), metadata.get("answer_text")]
    answers.append(dict(zip(letters, choices, strict=False)).get(right) if right else label)
    return float(any(_plain(answer) and f" {_plain(answer)} " in f" {_plain(text)} " for answer in answers if answer))


def _right_letter(label: Any, metadata: dict[str, Any], letters: list[str], choices: list[str]) -> str | None:
    if (named := str(metadata.get("correct_letter") or label).strip().upper()) in letters:
        return named
    if isinstance(label, str) and _plain(label) in choices[: len(letters)]:
        return letters[choices.index(_plain(label))]
    number = named.removesuffix(".0")  # A table's numbers are text.
    return letters[int(number)] if number.isdecimal() and int(number) < len(letters) else None


def _plain(text: object) -> str:
    return " ".join(re.findall(r"\w+", str(text).lower()))
