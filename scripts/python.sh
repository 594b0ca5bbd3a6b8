#!/bin/sh
# Print the path of a Python that has the modules named in the arguments: the active environment's if it
# has them, which needs no network, or else that of .venv, which is built when it is missing or stale.
set -eu

has_modules() {
    interpreter=$1
    shift
    "$interpreter" -c '
import importlib.util, sys
sys.exit(sys.version_info < (3, 11) or not all(map(importlib.util.find_spec, sys.argv[1:])))' "$@" 2>/dev/null
}

newest_python() {
    for candidate in $(for minor in $(seq 11 20); do command -v "python3.$minor" || true; done) \
        $(command -v python3 || true) "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3; do
        "$candidate" -c '
import ensurepip, sys, sysconfig, venv
v = sys.version_info
if v >= (3, 11) and v.releaselevel == "final" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    print(v.minor * 1000 + v.micro, sys.executable)' 2>/dev/null || true
    done | sort -n | tail -n 1 | cut -d ' ' -f 2-
}

pip_install() {
    .venv/bin/python -m pip install -qq --no-compile "$@" >&2
}

version_of() {
    .venv/bin/python -c 'import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))' "$1"
}

if has_modules python3 "$@"; then
    command -v python3
    exit
fi

if [ ! -x .venv/bin/python ]; then
    base=$(newest_python)
    [ -n "$base" ] || { echo "xnorm needs Python 3.11 or newer, with its venv module" >&2; exit 1; }
    echo "Creating .venv with $base" >&2
    "$base" -m venv .venv
fi

# Install into a .venv that lacks something, or that this script filled from another pyproject.toml.
stamp=.venv/installed-from.toml
if ! has_modules .venv/bin/python "$@" || { [ -f $stamp ] && ! cmp -s pyproject.toml $stamp; }; then
    echo "Installing PyTorch, JAX and the development tools into .venv (several GB)" >&2
    : >$stamp
    project=".[torch,jax,dev]"
    if command -v nvidia-smi >/dev/null; then
        pip_install -e "$project" "jax[cuda13]"
    elif [ "$(uname)" = Linux ]; then
        # The bare plugin is enough to lower the kernels for a GPU that is not there. Its version must be
        # JAX's, and either may be released first.
        pip_install --no-deps --upgrade jax-cuda13-plugin
        pip_install -e "$project" "jax<=$(version_of jax-cuda13-plugin)"
        pip_install --no-deps "jax-cuda13-plugin==$(version_of jaxlib)"
    else
        pip_install -e "$project"
    fi
    cp pyproject.toml $stamp
fi
echo .venv/bin/python
