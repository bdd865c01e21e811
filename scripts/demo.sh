#!/usr/bin/env bash
# Sets up if needed, then rescales a real training job across four daemons and checks the result.
# Usage: scripts/demo.sh [TEXT_FILE] [--catalog URL]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

"$root/scripts/setup.sh"
exec "$root/build/venv/bin/python" "$root/client/examples/demo/main.py" "$@"
