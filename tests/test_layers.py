"""What import-linter cannot say of the layout: how large an import circle may be."""

from pathlib import Path

import grimp

import enfold

PACKAGES = ("enfold", "enfold_middleware", "enfold_cli")


def folder_of(graph, module):
    return module if graph.find_children(module) else module.rpartition(".")[0]


def test_no_import_circle_spans_folders_or_holds_more_than_eight_files():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)  # typing and late imports count
    for module in graph.modules:
        circle = graph.find_upstream_modules(module) & graph.find_downstream_modules(module)
        circle.add(module)
        assert len(circle) <= 8, sorted(circle)
        assert len({folder_of(graph, one) for one in circle}) == 1, sorted(circle)


def test_few_files_lie_loose_in_the_runtime():
    assert len([*Path(enfold.__file__).parent.glob("*.py")]) <= 14


def test_only_the_command_touches_the_garbage_collector():
    graph = grimp.build_graph(*PACKAGES, include_external_packages=True, cache_dir=None)
    users = graph.find_modules_that_directly_import("gc")
    assert {module.partition(".")[0] for module in users} == {"enfold_cli"}
