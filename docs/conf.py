"""Sphinx's settings. `tools.website` writes the pages that are not in this folder."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import xnorm

project = "xnorm"
release = xnorm.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autosummary", "tools.website"]
# The tests of the manual read every *.md here, so a generated page has the other suffix.
source_suffix = {".md": "markdown", ".markdown": "markdown", ".rst": "restructuredtext"}
myst_heading_anchors = 4

default_role = "py:obj"
autosummary_generate = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "pydata_sphinx_theme"
html_title = f"xnorm {release}"
html_show_copyright = False
html_show_sourcelink = False
html_copy_source = False
html_sidebars = {"index": [], "generated/changelog": []}
html_theme_options = {"header_links_before_dropdown": 6, "navbar_align": "left"}
