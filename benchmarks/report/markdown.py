"""How figures and tables are written."""


def times(ratio):
    """A ratio, in bold where jrnn loses."""
    return f"**{ratio:.2f}×**" if ratio < 1 else f"{ratio:.1f}×" if ratio < 100 else f"{ratio:.0f}×"


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def sizes(shape):
    return ", ".join(map(str, shape))
