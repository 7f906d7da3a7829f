# Completion for nvlane's commands. The build fills in the table from their --help.
# shellcheck shell=bash

# Sets flags, commands, and what to offer as arguments and as each flag's value: choices, "/" for a path, or nothing.
_nvlane_look_up() { # "PROGRAM [COMMAND]"
    case $1 in
    # @CASES@
    *) flags='' arguments='' commands='' values=() ;;
    esac
}

_nvlane() {
    local program=${1##*/} current=$2 flags arguments commands pending='' word choices
    local -A values
    _nvlane_look_up "$program"
    # Bash makes the "=" of --flag=value a word of its own.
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
        choices=${commands:-$arguments}
    fi
    COMPREPLY=()
    if [[ $choices == / ]]; then
        compopt -o default
    else
        mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$current")
    fi
}

complete -F _nvlane @NAMES@
