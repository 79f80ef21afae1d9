#!/usr/bin/env bash
# Runs at each boot of the machine. The first boot's last test leaves a site behind, which the second looks at.
export PATH=/opt/dpagent/bin:/usr/sbin:/usr/bin DPAGENT_LAB_SLOWNESS=5
mapfile -t arguments </srv/arguments
pytest=(pytest --verbose --color=no --timeout=1800 --tb=short -p no:cacheprovider -p no:hypothesispytest -o norecursedirs=)

if [[ -e /srv/rebooted ]]; then
    "${pytest[@]}" tests/vm/after_reboot.py
elif dpagent install && "${pytest[@]}" tests/vm "${arguments[@]}"; then
    if [[ -e /srv/site ]]; then
        touch /srv/rebooted
        exec systemctl reboot
    fi
else
    false
fi
echo "RESULT: $?"
systemctl poweroff --force
