"""The Sphinx extension that adds the site's navigation, reference, examples and changelog.

The manual is plain Markdown, with links that work in a checkout. Here they are pointed at the site.
"""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import xnorm

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
GENERATED = DOCS / "generated"
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
LINK = re.compile(r"\[((?:[^][]|\[\w*\])*)\]\(([\w./-]+)(#[\w-]*)?\)")
PAGES_OF_FILES = {
    ROOT / "README.md": DOCS / "index.md",
    ROOT / "CHANGELOG.md": GENERATED / "changelog.markdown",
    ROOT / "examples": GENERATED / "examples.rst",
    **{path: GENERATED / f"{path.stem}.rst" for path in EXAMPLES},
}
# A name comes under the first topic that matches it, and under "Other" if none does.
TOPICS = {
    "xnorm": {
        "Your own functions": "fuse|elementwise.*",
        "Statistics and groups": "moments|l2_norm|standardize|summarize|Summary|Groups",
        "Norms": r".*_norm(_backward)?|Stats|Gradients",
        "Softmax and scaling": ".*(softmax|logsumexp|normalize|scale).*",
        "Threads": ".*_threads",
    },
    "xnorm.torch": {"Converting a model": ".*_norms|Record|Survey", "Modules": ".*Norm.*"},
    "xnorm.post": {"Steps": ".*"},
    "xnorm.sklearn": {"Transformers": ".*"},
}
# These say nothing that the class's own page does not.
HIDDEN_MEMBERS = ["extra_repr", "reset_parameters"]


def heading(title, rule="="):
    return f"{title}\n{rule * len(title)}\n\n"


def directive(first_line, *lines, options=()):
    body = "".join(f"   {line}\n" for line in [*(f":{option}" for option in options), "", *lines])
    return f".. {first_line}\n{body}\n"


def contents(*pages, options=("maxdepth: 1",)):
    return directive("toctree::", *pages, options=options)


def with_site_links(text, folder):
    def rewrite(link):
        label, target, anchor = link.groups("")
        path = (folder / target).resolve()
        path = PAGES_OF_FILES.get(path, path)
        if path.is_dir():
            return label
        address = path.relative_to(DOCS) if path.is_relative_to(DOCS) else None
        address = address or ".." / path.relative_to(ROOT)
        return f"[{label}](/{address.as_posix()}{anchor})"

    # The odd parts are code, in which brackets before parentheses are no link.
    parts = re.split(r"(?ms)(^```.*?^```)", text)
    parts[::2] = [LINK.sub(rewrite, part) for part in parts[::2]]
    # An example ends in a blank line only so that doctest finds the end of its output.
    parts[1::2] = [part.replace("\n\n```", "\n```") for part in parts[1::2]]
    return "".join(parts)


def in_readme_order(folder):
    """Return the folder's pages, in the order in which the README last links to each."""
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = sorted(path for path in folder.glob("*.md") if path != DOCS / "index.md")
    pages.sort(
        key=lambda path: readme.rfind(f"({path.relative_to(ROOT).as_posix()})") % len(readme)
    )
    return [f"/{path.relative_to(DOCS).with_suffix('').as_posix()}" for path in pages]


def name_page(module, name):
    found = getattr(module, name)
    text = heading(name) + directive(f"currentmodule:: {module.__name__}")
    if inspect.isclass(found):
        hidden = [*HIDDEN_MEMBERS, *(n for n in vars(found) if re.fullmatch("set_.*_request", n))]
        hidden += getattr(found, "_fields", ())  # A named tuple's docstring describes them.
        options = ["members:", f"exclude-members: {', '.join(hidden)}"]
        return text + directive(f"autoclass:: {name}", options=options)
    text += directive(f"autofunction:: {name}")
    if found is xnorm.fuse:
        text += heading("Methods of a fused function", "-")
        text += directive("currentmodule:: xnorm._api.fusion.fused")
        for method in ("backward", "explain"):
            text += directive(f"automethod:: Fused.{method}", options=["no-index:"])
    return text


def reference_pages():
    inner = (found.name for found in pkgutil.iter_modules(xnorm.__path__))
    modules = ["xnorm", *(f"xnorm.{name}" for name in inner if not name.startswith("_"))]
    yield (
        "reference.rst",
        heading("Reference") + contents(*modules, options=["maxdepth: 2", "titlesonly:"]),
    )
    for module in map(importlib.import_module, modules):
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        names.sort(key=lambda name: name[0].isupper())
        for name in names:
            yield f"{module.__name__}.{name}.rst", name_page(module, name)
        text = heading(module.__name__) + directive(f"automodule:: {module.__name__}")
        for topic, pattern in (TOPICS.get(module.__name__, {}) | {"Other": ".*"}).items():
            if chosen := [name for name in names if re.fullmatch(pattern, name)]:
                names = [name for name in names if name not in chosen]
                text += heading(topic, "-")
                text += directive(
                    "autosummary::", *chosen, options=["toctree:", "signatures: none"]
                )
        yield f"{module.__name__}.rst", text


def other_pages():
    for title, folder in [("Guide", ""), ("Recipes", "recipes"), ("Internals", "internals")]:
        yield f"{title.lower()}.rst", heading(title) + contents(*in_readme_order(DOCS / folder))
    yield "examples.rst", heading("Examples") + contents(*(path.stem for path in EXAMPLES))
    for path in EXAMPLES:
        source = directive(f"literalinclude:: /../examples/{path.name}")
        yield f"{path.stem}.rst", heading(path.name) + source
    yield "changelog.markdown", (ROOT / "CHANGELOG.md").read_text("utf-8")


def write_pages(app):
    pages = dict([*reference_pages(), *other_pages()])
    GENERATED.mkdir(exist_ok=True)
    for path in GENERATED.iterdir():
        path.unlink()
    for name, text in pages.items():
        (GENERATED / name).write_text(text, "utf-8")


def read_page(app, name, source):
    if name == "index":
        app.env.note_dependency(ROOT / "README.md")
        sections = ["guide", "recipes", "reference", "examples", "internals", "changelog"]
        listed = "".join(f"generated/{section}\n" for section in sections)
        readme = with_site_links((ROOT / "README.md").read_text("utf-8"), ROOT)
        source[0] = f"{readme}\n```{{toctree}}\n:hidden:\n{listed}```\n"
    elif name == "generated/changelog":
        source[0] = with_site_links(source[0], ROOT)
    elif not name.startswith("generated/"):
        source[0] = with_site_links(source[0], (DOCS / name).parent)


def setup(app):
    app.connect("builder-inited", write_pages)
    app.connect("source-read", read_page)
