"""An SVG document that grows to hold what is put on it.

It has no style sheet and no ids, which would leak between the pictures in one notebook.
"""

from xml.etree import ElementTree

from orthostrat import _text

INK, PALE_INK, PAPER, RULE = "#1f2430", "#5b6472", "#ffffff", "#d3d8e0"
MARGIN = 20
FONT_SIZE = 13

_LEAST_LINE = 620
_FONTS = "system-ui, 'Segoe UI', Helvetica, Arial, 'DejaVu Sans', sans-serif"

Value = str | float


def text_width(content: str, size: float = FONT_SIZE, is_bold: bool = False) -> int:
    """A generous guess, since the viewer picks the font."""
    narrow = sum(map(content.count, " ,.:;()fijlrt"))
    broad = sum(char in "mw=+" or char.isupper() for char in content) + sum(
        map(content.count, "MW")
    )
    ems = 0.64 * _text.width(content) - 0.26 * narrow + 0.24 * broad
    return round(ems * size * (1.12 if is_bold else 1))


def _attributes(values: dict[str, Value]) -> dict[str, str]:
    return {
        name.replace("_", "-"): value if isinstance(value, str) else f"{value:g}"
        for name, value in values.items()
    }


class Canvas:
    def __init__(self, title: str, description: str) -> None:
        self.root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        self.add("title").text = title
        self.add("desc").text = description
        # Its own background makes it legible on a page of any colour.
        self._paper = self.add("rect", x=0.5, y=0.5, rx=8, fill=PAPER, stroke=RULE)
        self._right = 0.0

    def add(
        self, tag: str, parent: ElementTree.Element | None = None, **values: Value
    ) -> ElementTree.Element:
        owner = self.root if parent is None else parent
        element = ElementTree.SubElement(owner, tag, _attributes(values))
        element.tail = "\n" if parent is None or tag == "g" else None
        return element

    def reach(self, x: float) -> None:
        self._right = max(self._right, x)

    def room(self, size: int) -> int:
        """About how many characters of that size make a line that does not widen the picture."""
        return round(max(self._right, _LEAST_LINE) / (0.59 * size))

    def write(self, x: float, y: float, content: str, **values: Value) -> None:
        self.add("text", None, x=x, y=y, **values).text = content
        if "text_anchor" not in values:
            size = float(values.get("font_size", FONT_SIZE))
            self.reach(x + text_width(content, size, "font_weight" in values))

    def finish(self, bottom: float) -> str:
        width, height = round(self._right + MARGIN), round(bottom + MARGIN)
        self._paper.attrib |= _attributes({"width": width - 1, "height": height - 1})
        self.root.attrib |= _attributes(
            {
                "width": width,
                "height": height,
                "viewBox": f"0 0 {width} {height}",
                "style": "max-width:100%;height:auto",
                "font-family": _FONTS,
                "font-size": FONT_SIZE,
                "fill": INK,
            }
        )
        return ElementTree.tostring(self.root, "unicode") + "\n"
