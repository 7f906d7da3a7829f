# Completion for nvlane's commands. The build fills in the table from their --help.
# shellcheck shell=bash

# Sets flags, commands, and values: for each flag that takes one, its choices, "/" for a path, or nothing.
_nvlane_look_up() { # "PROGRAM [COMMAND]"
    case $1 in
    # @CASES@
    *) flags='' commands='' values=() ;;
    esac
}

_nvlane() {
    local program=${1##*/} current=$2 flags commands pending='' word choices
    local -A values
    _nvlane_look_up "$program"
    # Bash splits words at "=" and ":" too.
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        if [[ $word == = ]]; then
            continue
        elif [[ $pending ]]; then
            pending=''
        elif [[ $word == -* && ${values[$word]+set} ]]; then
            pending=$word
        elif [[ $commands && " $commands " == *" $word "* ]]; then
            _nvlane_look_up "$program $word"
        fi
    done

    if [[ $pending ]]; then
        choices=${values[$pending]}
    elif [[ $current == -* ]]; then
        choices=$flags
    else
        choices=${commands:-/}
    fi
    COMPREPLY=()
    if [[ $choices == / ]]; then
        compopt -o default
    else
        mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$current")
    fi
}

complete -F _nvlane @NAMES@
