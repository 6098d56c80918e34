"""Bring the repository's other pages into the site, so that one set of links serves both."""

from pathlib import Path
from typing import Any

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

_OUTSIDE = ("*.md", "examples/**/*.csv", "notebooks/*.ipynb", "benchmarks/*.py")


@event_priority(100)  # Before the plugin that renders notebooks.
def on_files(files: Files, config: Any) -> Files:
    root = Path(config.config_file_path).parent
    for path in sorted(path for pattern in _OUTSIDE for path in root.glob(pattern)):
        name = path.relative_to(root).as_posix()
        files.append(File(name, str(root), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../", "](").replace("](docs/", "](")
