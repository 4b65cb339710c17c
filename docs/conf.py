"""Sphinx's settings. `make docs` builds the site from the repository's root into build/site."""

import re

from sphinx.ext.napoleon import GoogleDocstring

project = html_title = "unrolled-vamp"
html_theme = "furo"
html_show_copyright = False
html_static_path = html_css_files = ["equations.css"]
extensions = ["myst_parser", "sphinx.ext.autodoc"]
include_patterns = ["index.rst", "CHANGELOG.md", "docs/**", "checkpoints/*.md", "train/*.md"]
myst_heading_anchors = 3
add_module_names = False
autodoc_default_options = {
    "members": True,
    # scikit-learn adds these methods, with links into its own manual.
    "exclude-members": "set_fit_request, set_predict_request, set_score_request",
}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

# An example, a literal block or inline code, or else a star or a bar.
_CODE_OR_MARK = re.compile(r"(>>>.*?(?:\n\n|\Z)|::\n\n.*?\n(?=\S|\Z)|``.*?``)|([*|])", re.DOTALL)


def format_docstring(app, what, name, obj, options, lines):
    """Keep the stars of shapes and the bars of magnitudes as text, and lay out the arguments."""
    text = _CODE_OR_MARK.sub(lambda match: match[1] or f"\\{match[2]}", "\n".join(lines))
    lines[:] = GoogleDocstring(text).lines()


def setup(app):
    app.connect("autodoc-process-docstring", format_docstring)
