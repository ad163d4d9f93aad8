"""A report as one HTML page that needs no other file."""

import base64
from collections.abc import Iterable
from html import escape

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
       color: #222; background: white; }
h1 + p { font-size: 1.15rem; }
section { overflow-x: auto; margin: 1.5rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
caption { color: #555; padding-bottom: 0.4rem; }
th, td { padding: 0.3rem 0.7rem; border-bottom: 1px solid #ddd; white-space: nowrap; }
pre { background: #f5f5f5; padding: 0.7rem; font-size: 12px; overflow-x: auto; }
img { max-width: 100%; }
"""


def page_html(title: str, summary: str, sections: Iterable[str]) -> str:
    """Return the whole page. `title` and `summary` are text. The sections are HTML."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><title>{escape(title)}</title>'
        f"<style>{_STYLE}</style></head>\n<body><h1>{escape(title)}</h1><p>{escape(summary)}</p>\n"
        + "\n".join(f"<section>{section}</section>" for section in sections if section)
        + "</body></html>\n"
    )


def picture(png: bytes, alt: str) -> str:
    return f'<img alt="{escape(alt)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)
