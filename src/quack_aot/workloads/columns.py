"""The columns of a CSV of shapes: the names that they go by, and which of them are read."""

import re
from collections.abc import Sequence

from ..core.messages import quoted

DIMENSIONS = ("m", "n", "k", "rows")
SIZES = (*DIMENSIONS, "batch", "top_k", "calls")
COLUMNS = (*SIZES, "dtype", "layout", "epilogue", "store", "op", "form", "grouped", "gather", "fp8")
SYNONYMS = {
    "batch": "b l bs bsz batchsize batchsz batchcount batchdim batches nbatch nbatches numbatches",
    "calls": "count ncalls numcalls callcount ofcalls numberofcalls",
    "top_k": "topk",
    "dtype": "type precision dt dtypes datatype elementtype torchdtype indtype inputdtype "
    "inputtype dtypein adtype bdtype abdtype dtypea dtypeb atype btype",
}
"""Other names for a column, without their spaces, hyphens and underscores."""
VAGUE = ("b", "l", "bs", "type", "precision", "dt", "count")
"""Synonyms that have other meanings too. They count only if a cell fits the column."""
SEQUENCE_LENGTHS = ("seq", "seqlen", "seqlength", "sequencelen", "sequencelength")
"""Beside one of these, a batch size is likely the model's, which M already counts."""
RESULTS = frozenset(
    (
        *("regime", "gpu", "config", "right", "bytes", "our_us", "cublas_us", "eager_us"),
        *("best_config", "best_us", "compiled_us", "compiled_first_s", "copy_tbps"),
        *("cublaslt_us", "cublaslt_rank", "cublaslt_exact", "cublaslt_offered"),
    )
)
"""What `bench --csv` writes beside each problem."""
NOTHING = ("", "none", "-", "na", "n/a", "nan", "null")
"""What a cell of an optional column may hold for its default."""
DTYPE_WORDS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "f16": "fp16"}

_MEANINGS = {word: column for column, words in SYNONYMS.items() for word in words.split()}
_NO_GAPS = str.maketrans("", "", " _-.")
_SCALE = re.compile(
    r"[(\[] ?(in )?(ki?|thousands?|millions?|[x\xd7*] ?\d[\d,.^]*k?|\d+ ?[x\xd7]|'?1?,?000s?|log2)"
    r" ?[)\]]"
)


def name_of(title: str) -> str:
    """A header's cell in lower case, without markup or a note such as that of `M (tokens)`."""
    return title.partition("(")[0].partition("[")[0].strip("#*:`\ufeff \t\xa0").lower()


def word_of(cell: str) -> str:
    """A cell in this project's spelling: `torch.Float16` is `fp16`."""
    word = cell.lower().removeprefix("torch.")
    return DTYPE_WORDS.get(word, word)


def is_header(cells: Sequence[str]) -> bool:
    names = set(map(name_of, set(cells)))
    return any(x <= names for x in ({"m", "n", "k"}, {"op", "m", "n"}, {"op", "rows", "n"}))


def is_vague(title: str) -> bool:
    return name_of(title) in VAGUE


def columns_of(titles: Sequence[str]) -> dict[int, str]:
    """The place of each cell of a header that names a column, and that column."""
    names = {place: name_of(x) for place, x in enumerate(titles) if x}
    words = {name.translate(_NO_GAPS) for name in names.values()}
    own = [name for name in names.values() if name in COLUMNS]
    if twice := [x for x in COLUMNS if own.count(x) > 1]:
        raise ValueError(f"two columns are called {twice[0]}")
    taken = {*own, *(() if words.isdisjoint(SEQUENCE_LENGTHS) else ("batch",))}
    columns, synonyms = {}, set()
    for place, name in names.items():
        title, word = titles[place].lower(), name.translate(_NO_GAPS)
        if name in COLUMNS:
            columns[place] = name
        elif (column := _MEANINGS.get(word)) and column not in taken:
            is_operand = name == "b" and "a" in words
            is_explained = name in VAGUE and title.endswith((")", "]")) and column not in title
            if is_operand or is_explained:  # such as `L (layers)`
                continue
            if word in synonyms:
                raise ValueError(f"two columns are called {quoted(name, 40)}")
            synonyms.add(word)
            columns[place] = column
        if columns.get(place) in SIZES and _SCALE.search(title):
            raise ValueError(f"{quoted(titles[place], 40)} has a scale; write the sizes in full")
    return columns
