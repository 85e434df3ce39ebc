# Completes runnel arguments in bash. Falls back to file names if `runnel --complete` prints no candidates.
_runnel() {
    local line=${COMP_LINE:0:COMP_POINT} words
    read -ra words <<< "$line"
    [[ $line == *' ' ]] && words+=('')
    local word=${line##* } IFS=$'\n'
    COMPREPLY=($("${1/#\~/$HOME}" --complete "${words[@]:1}" 2> /dev/null))
    COMPREPLY=("${COMPREPLY[@]#"${word%"$2"}"}") # bash replaces only what follows a colon
}
complete -o default -F _runnel runnel
