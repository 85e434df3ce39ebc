#compdef runnel
# Completes runnel arguments in zsh. Falls back to file names if `runnel --complete` prints no candidates.
_runnel() {
    local -a candidates=(${(f)"$(${~words[1]} --complete "${(@)words[2,CURRENT]}" 2> /dev/null)"})
    if (($#candidates)); then compadd -a candidates; else _files; fi
}
if [[ $funcstack[1] == _runnel ]]; then _runnel; else compdef _runnel runnel; fi # autoloaded from fpath, or sourced
