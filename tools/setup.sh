# shellcheck shell=bash
# Sourced by the tools: installs the system packages and the venv, each only if it is missing or stale.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${DPAGENT_VENV:-$root/.venv}

fail() {
    echo "$*" >&2
    exit 1
}

install_packages() {
    local profile=$1 package profiles missing=()
    command -v apt-get >/dev/null || {
        echo "This is not Debian or Ubuntu: install the equivalents of bindep.txt yourself." >&2
        return
    }
    while read -r package profiles; do
        [[ -z $package || $package == \#* ]] && continue
        [[ -z $profiles || $profiles == *"$profile"* ]] || continue
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done <"$root/bindep.txt"
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}" >&2
    apt-get update -qq >&2
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

find_python() {
    local python
    for python in /usr/bin/python3 python3 python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    fail "dpagent needs Python 3.11 or newer, with its venv module (on Ubuntu 22.04: python3.11-venv)."
}

# The lab's control plane, in a venv of its own. uWSGI takes a minute to compile.
set_up_cloud() {
    local cloud=${DPAGENT_CLOUD_VENV:-$venv-cloud} requirements wanted
    read -ra requirements <<<"${NEUTRON_REQUIREMENTS:-neutron==29.*}"
    # Neutron imports eventlet without declaring it.
    requirements+=(eventlet neutron-fwaas pymysql uwsgi)
    requirements+=(keystone openstack-placement python-openstackclient tempest)
    install_packages cloud
    wanted=$(echo "$root ${requirements[*]}" | cat - "$root/setup.cfg" "$root/tempest_plugin/pyproject.toml")
    [[ -e $cloud/installed && $(<"$cloud/installed") == "$wanted" ]] && return
    echo "Installing Neutron into $cloud" >&2
    "$(find_python)" -m venv "$cloud"
    local install=("$cloud/bin/pip" install --quiet --disable-pip-version-check)
    "${install[@]}" "${requirements[@]}" >&2
    # The server plugin uses only what Neutron brings, whose versions the agent's needs must not change.
    "${install[@]}" --no-deps --editable "$root" --editable "$root/tempest_plugin" >&2
    echo "$wanted" >"$cloud/installed"
}

# Nova and Glance, in a third venv, and the guest that they boot.
set_up_nova() {
    local nova=${DPAGENT_NOVA_VENV:-$venv-nova} requirements
    read -ra requirements <<<"${NOVA_REQUIREMENTS:-nova==34.* glance==33.*} libvirt-python pymysql"
    set_up_cloud
    install_packages nova
    if [[ $(cat "$nova/installed" 2>/dev/null) != "${requirements[*]}" ]]; then
        echo "Installing Nova into $nova" >&2
        "$(find_python)" -m venv "$nova"
        "$nova/bin/pip" install --quiet --disable-pip-version-check "${requirements[@]}" >&2
        echo "${requirements[*]}" >"$nova/installed"
    fi
    cmp -s "$root/tools/guest-init" "$nova/guest/init" || "$root/tools/guest-image" "$nova/guest"
}

# Other installations of the agent that tests run: each release, and this one on OpenStack's pinned libraries.
set_up_other_agents() {
    local release source constraints pinned install=(install --quiet --disable-pip-version-check)
    while read -r release; do
        [[ -d $venv/releases/$release/dpagent ]] && continue
        echo "Installing release $release into $venv/releases" >&2
        source=$(mktemp -d)
        git -c safe.directory="$root" -C "$root" archive "$release" | tar -x -C "$source" ||
            fail "The tests need commit $release; run: git fetch --unshallow"
        "$venv/bin/pip" "${install[@]}" --no-deps --target "$venv/releases/$release" "$source" >&2
        rm -r "$source"
    done <"$root/tests/releases/releases.txt"
    for constraints in "$root"/tests/constraints/*.txt; do
        pinned=$venv-$(basename "$constraints" .txt)
        cat "$root/setup.cfg" "$constraints" | cmp -s - "$pinned/installed" && continue
        echo "Installing dpagent into $pinned" >&2
        "$(find_python)" -m venv "$pinned"
        "$pinned/bin/pip" "${install[@]}" --constraint "$constraints" --editable "${root}[eventlet,neutron]" >&2
        cat "$root/setup.cfg" "$constraints" >"$pinned/installed"
    done
}

# Takes a profile of bindep.txt: lab or test.
set_up() {
    local profile=$1 target python
    ((EUID == 0)) || fail "The lab makes network namespaces, which needs root: run this with sudo."
    install_packages "$profile"
    if [[ ! -x $venv/bin/pip ]]; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    target="${root}[neutron]"
    [[ $profile == test ]] && target="${root}[neutron,test]"
    if ! cmp -s "$root/setup.cfg" "$venv/installed-$profile"; then
        echo "Installing dpagent into $venv" >&2
        "$venv/bin/pip" install --quiet --disable-pip-version-check --editable "$target" >&2
        cp "$root/setup.cfg" "$venv/installed-$profile"
    fi
    PATH=$venv/bin:$PATH
}
