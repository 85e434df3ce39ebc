# Completes runnel arguments in fish. Falls back to file names if `runnel --complete` prints no candidates.
function __runnel_list_candidates
    set -l words (commandline -opc)
    set -l current_word (commandline -ct)
    $words[1] --complete $words[2..] "$current_word" 2> /dev/null
end
complete -c runnel -n 'count (__runnel_list_candidates)' -f -a '(__runnel_list_candidates)'
