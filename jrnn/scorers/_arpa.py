r"""Reads the ARPA format of back-off language models.

    \data\
    ngram 1=3                the number of n-grams of each order
    ngram 2=1

    \1-grams:
    -99   <s>  -0.3          log10 probability, words, and log10 back-off weight if it isn't 0
    -0.3  yes
    -0.3  </s>

    \2-grams:
    -0.1  <s> yes

    \end\

Lines are split as bytes, since a word may hold a space that isn't ASCII.
"""

import array
import codecs
import collections
import contextlib
import gzip
import io
import itertools
import math
import os
import re
import zlib
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped]

FilePath = str | os.PathLike[str]
_Lines = Iterator[tuple[int, bytes]]

MOST_NGRAMS = 2**29  # their hash table is indexed by int32
_END = b"\\end\\"
_OTHER_FORMATS: dict[tuple[bytes, ...], str] = {  # by how they begin
    (b"mmap lm ",): "a KenLM binary. Pass the ARPA file that build_binary made it from",
    (b"SRILM_BINARY",): "an SRILM binary. Convert it with ngram -write-lm",
    (b"iARPA", b"qARPA", b"blmt", b"Qblmt"): "in an IRSTLM format. Convert it with compile-lm",
}


class Section(NamedTuple):
    """The n-grams of one order."""

    words: np.ndarray  # [count, order]: numbers in `Arpa.words`
    log_probs: np.ndarray  # natural logs
    back_offs: np.ndarray
    lines: np.ndarray  # where each stands in the file


class Arpa(NamedTuple):
    """A file's contents. Each word has a 1-gram, but a longer n-gram's parts may be missing."""

    path: FilePath
    words: dict[str, int]  # numbered from 1, in order
    sections: list[Section]  # 1-grams first


def read_arpa(path: FilePath) -> Arpa:
    """Reads a plain or gzipped file, with a progress bar if standard error is a terminal."""
    numbers: dict[bytes, int] = collections.defaultdict(itertools.count(1).__next__)
    sections: dict[int, Section] = {}
    with contextlib.closing(_blocks(path)) as blocks:
        lines = enumerate(itertools.chain.from_iterable(blocks), 1)
        counts, (line, heading) = _read_header(path, lines)
        while heading != _END:
            match = re.fullmatch(rb"\\(\d+)-grams:", heading)
            if not match or (order := int(match[1])) not in counts or order in sections:
                raise fault(path, line, f"{_quoted(heading)} is no section that is still to come.")
            sections[order], (line, heading) = _read_section(path, lines, order, numbers)
        collections.deque(blocks, maxlen=0)  # gzip checks its checksum at the very end

    for order, (line, count) in counts.items():
        if (found := len(sections[order].lines) if order in sections else 0) != count:
            problem = f"the header's count of {order}-grams is {count}, but the file has {found}."
            raise fault(path, line, problem)
    highest = max((order for order, (_, count) in counts.items() if count), default=1)
    ordered = [sections.get(order, _empty_section(order)) for order in range(1, highest + 1)]
    return Arpa(path, _decode_words(path, list(numbers), ordered), ordered)


def fault(path: FilePath, line: int, problem: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {problem}")


def _blocks(path: FilePath) -> Generator[list[bytes], None, None]:
    """The file's lines, about a megabyte at a time. Half a line at its end is left out."""
    with open(os.fspath(path), "rb") as raw:
        is_gzip = raw.peek(2).startswith(b"\x1f\x8b")
        file = io.BufferedReader(gzip.GzipFile(fileobj=raw)) if is_gzip else raw
        size, name = os.fstat(raw.fileno()).st_size, os.path.basename(path)
        with tqdm(
            desc=name, total=size, unit="B", unit_scale=True, leave=False, disable=None
        ) as bar:
            try:
                _refuse_other_formats(path, file.peek(64).lstrip())
                while block := file.readlines(2**20):
                    is_whole = block[-1].endswith(b"\n") or block[-1].strip() == _END
                    yield block if is_whole else block[:-1]
                    if raw.seekable():
                        bar.update(raw.tell() - bar.n)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise ValueError(f"{path} is cut off or damaged: gzip says: {error}.") from None


def _refuse_other_formats(path: FilePath, start: bytes) -> None:
    for signature, description in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise ValueError(f"{path} must be an ARPA file, but is {description}.")


def _read_header(
    path: FilePath, lines: _Lines
) -> tuple[dict[int, tuple[int, int]], tuple[int, bytes]]:
    """For each order the line that counts it and its count; and the heading that follows."""
    for line, text in lines:  # noqa: B007
        if text.removeprefix(codecs.BOM_UTF8).strip() == b"\\data\\":
            break
    else:
        raise ValueError(
            f"{path} has no line \\data\\, so it is not an ARPA file in UTF-8, plain or gzipped."
        )
    counts: dict[int, tuple[int, int]] = {}
    for line, text in lines:
        text = text.strip()
        if match := re.fullmatch(rb"ngram\s+([1-9]\d?)\s*=\s*(\d+)", text):
            counts[int(match[1])] = line, int(match[2])
            if (total := sum(count for _, count in counts.values())) > MOST_NGRAMS:
                problem = f"the counts come to {total}, but at most 2**29 n-grams can be held."
                raise fault(path, line, f"{problem} Prune the model.")
        elif counts and text.startswith(b"\\"):
            return counts, (line, text)
        elif text:
            raise fault(path, line, f"expected a count such as 'ngram 1=9', not {_quoted(text)}.")
    raise _cut_off(path, line)


def _read_section(
    path: FilePath, lines: _Lines, order: int, numbers: dict[bytes, int]
) -> tuple[Section, tuple[int, bytes]]:
    """The n-grams up to the next heading, and that heading. `numbers` numbers new words."""
    words, places, values = array.array("i"), array.array("i"), array.array("d")
    number_of, line = numbers.__getitem__, 0
    for line, text in lines:
        if not (fields := text.split()):
            continue
        if fields[0].startswith(b"\\"):
            break
        try:
            [back_off] = fields[order + 1 :] if len(fields) != order + 1 else [b"0"]
            values.extend((float(fields[0]), float(back_off)))
        except ValueError:
            expected = f"a log-probability, {order} word{'s' * (order > 1)} and perhaps a back-off"
            raise fault(path, line, f"expected {expected}, not {_quoted(text)}.") from None
        words.extend(map(number_of, fields[1 : order + 1]))
        places.append(line)
    else:
        raise _cut_off(path, line)

    with np.errstate(over="ignore"):
        logs = (np.asarray(values).reshape(-1, 2) * math.log(10)).astype(np.float32)
    if not (is_sound := (logs < np.inf).all(axis=1)).all():
        raise fault(path, places[is_sound.argmin()], "a log-probability can't be NaN or +inf.")
    log_probs, back_offs = logs.T
    section = Section(
        np.asarray(words).reshape(-1, order), log_probs, back_offs, np.asarray(places)
    )
    return section, (line, text.strip())


def _empty_section(order: int) -> Section:
    none = np.zeros(0, np.float32)
    return Section(np.zeros((0, order), np.int32), none, none, np.zeros(0, np.int32))


def _decode_words(path: FilePath, words: list[bytes], sections: list[Section]) -> dict[str, int]:
    """The words as text, once each is known to have a 1-gram."""
    lines = np.zeros(1 + len(words), np.int32)
    lines[sections[0].words[:, 0]] = sections[0].lines
    for section in sections[1:]:
        if len(unlisted := np.argwhere(lines[section.words] == 0)):
            row, column = unlisted[0]
            word = words[section.words[row, column] - 1]
            raise fault(path, section.lines[row], f"{_quoted(word)} is not among the 1-grams.")
    numbers = {}
    for number, word in enumerate(words, 1):
        try:
            numbers[word.decode()] = number
        except UnicodeDecodeError:
            problem = f"{_quoted(word)} is not UTF-8. Convert the file, for instance with iconv."
            raise fault(path, int(lines[number]), problem) from None
    return numbers


def _cut_off(path: FilePath, line: int) -> ValueError:
    place = f" after line {line}" if line else ""
    return ValueError(f"{path} is cut off{place}: it has no line \\end\\.")


def _quoted(text: bytes) -> str:
    return f"'{text.strip()[:60].decode(errors='replace')}'"
