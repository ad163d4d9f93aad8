from markupsafe import Markup

from shrinker.core.tables import Table


def test_the_first_column_is_on_the_left_and_the_others_on_the_right():
    table = Table("Sizes", ["model", "kB"], [["a", 1000]])
    assert repr(table) == "Sizes\nmodel    kB\na      1000"
    assert table._repr_html_() == (
        '<table class="tex2jax_ignore mathjax_ignore">'
        '<caption style="caption-side:top;text-align:left">Sizes</caption>'
        '<thead><tr><th style="text-align:left">model</th><th style="text-align:right">kB</th></tr></thead>'
        '<tbody><tr><td style="text-align:left">a</td><td style="text-align:right">1000</td></tr></tbody></table>'
    )


def test_even_a_cell_that_calls_itself_html_stays_text():
    html = Table("<i>", ["<i>"], [[Markup("<i>")]])._repr_html_()
    assert html.count("&lt;i&gt;") == 3
