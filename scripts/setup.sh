# Sourced by run and test. `install EXTRAS` makes .venv and installs into it, unless that is done already.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

install() {
  local stamp="$root/.venv/installed$1" wanted
  wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing manyheads$1 into $root/.venv; the first time, this takes a few minutes." >&2
    [ -x "$root/.venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    (cd "$root" && .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".$1")
    echo "$wanted" >"$stamp"
  fi
  export PATH="$root/.venv/bin:$PATH"
}
