"""The linter that keeps the folders of the C++ code in their layers."""

import pytest

from scripts.check_layers import violations


@pytest.mark.parametrize(
    "path, header",
    [
        ("daemon/worker/a.cc", "daemon/coordinator/rescale.h"),
        ("daemon/coordinator/a.cc", "daemon/worker/attach.h"),
        ("daemon/record/a.h", "daemon/catalog/catalog.h"),
        ("daemon/dataset/formats/a.cc", "daemon/transport/fetch.h"),
        ("ptc/layout/a.cc", "ptc/manifest/manifest.h"),
        ("ptc/plan/a.cc", "ptc/v1/records.pb.h"),
        ("client/cpp/a.cc", "daemon/base/checksum.h"),
        ("daemon/node/a.cc", "../coordinator/rescale.h"),
    ],
)
def test_an_include_against_the_layers_is_named_with_its_line(path, header):
    (message,) = violations(path, f'#include <map>\n#include "{header}"\n')
    assert message.startswith(f"{path}:2: ")
    assert header in message


def test_a_folder_may_use_what_its_dependencies_use():
    text = '#include "ptc/geometry/box.h"\n#include "daemon/catalog/catalog.h"\n'
    assert list(violations("daemon/coordinator/a.cc", text)) == []


@pytest.mark.parametrize("path", ["daemon/new/a.cc", "ptc/new/a.cc", "new/a.cc"])
def test_a_new_folder_must_be_listed(path):
    assert "not listed" in next(violations(path, ""))


@pytest.mark.parametrize(
    "line",
    [
        "const absl::Time limit = absl::Now();",
        "std::jthread helper(work);",
        "auto now = std::chrono::steady_clock::now();",
        "absl::Mutex mutex_;",
    ],
)
def test_simulated_code_may_not_go_past_the_runtime(line):
    (message,) = violations("daemon/coordinator/a.cc", line)
    assert "daemon/base/runtime.h" in message
    assert list(violations("daemon/catalog/a.cc", line)) == []
