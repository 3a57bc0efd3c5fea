"""Reads an edge list as people save them."""

import codecs
import csv
import math
import re
from pathlib import Path

# A spreadsheet's #N/A or #REF! is a broken edge, not a comment.
COMMENT = re.compile(r'[\t"]*(#(?!N/A|[A-Z/0]+[!?])|%|//|sep=)')
NAME = re.compile(r"(?!#).*\w")
HEADINGS = {"source", "target", "from", "to", "src", "dst", "fromnodeid", "tonodeid", "weight"}


def _text(path):
    data = Path(path).read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _fields(line):
    """Names may hold spaces if a tab, comma or semicolon separates them, or if they are quoted."""
    for separator in "\t,; ":
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        fields = [field.strip() for field in fields]
        while fields and not fields[-1]:
            fields.pop()
        if len(fields) != 1:
            return fields
    return fields


def read(path):
    """(source, target, weight) for each line. The third column, a weight, is optional."""
    edges = []
    for number, line in enumerate(_text(path).splitlines(), 1):
        line = line.partition(" #")[0].strip("\x1a ")
        if COMMENT.match(line) or not (fields := _fields(line)):
            continue
        if {field.lower() for field in fields} <= HEADINGS:
            if edges:
                raise ValueError(f"{path}, line {number}: start the lines above the heading with #")
            if fields[0].lower() in ("target", "to", "dst", "tonodeid", "weight"):
                raise ValueError(f"{path}, line {number}: put the source in the first column")
            continue
        try:
            source, target, weight = fields if len(fields) == 3 else (*fields, "1")
            if not (NAME.match(source) and NAME.match(target) and 0 <= float(weight) < math.inf):
                raise ValueError
        except ValueError:
            raise ValueError(
                f"{path}, line {number}: expected a source, a target and perhaps a weight, "
                f"not {line!r}. Start a comment with #."
            ) from None
        source, target = (re.sub(r"^(\d+)\.0+$", r"\1", name) for name in (source, target))
        edges.append((source, target, float(weight)))
    if not edges:
        raise ValueError(f"{path} has no edges")
    return edges
