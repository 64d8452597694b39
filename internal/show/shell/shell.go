// Package shell writes commands for a person to paste into a POSIX shell.
//
// A command may hold a name that anyone chose, and is run as root. So it is always built from words, and never by
// formatting:
//
//	shell.Command("nft", "list", "chain", "ip", "filter", "a; b") // nft list chain ip filter 'a; b'
//
// The exporter and the kubectl plugin share the package, so that they print a remedy alike.
package shell

import (
	"regexp"
	"slices"
	"strings"
)

var plainWord = regexp.MustCompile(`^[A-Za-z0-9_./=:,-]+$`)

// Command joins words so that the shell gives the program each one as it is.
func Command(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = word
		if !plainWord.MatchString(word) {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}

// Script merges the remedies of several families, and says where each command is to be run.
// Deleting kube-proxy's pod comes last: it must follow every repair, and it takes the log with it.
func Script(remedies ...[]string) (lines []string) {
	var onNode, reads, deletions []string
	for _, command := range slices.Concat(remedies...) {
		list := &reads
		if !strings.HasPrefix(command, "kubectl ") {
			list = &onNode
		} else if strings.Contains(command, " delete pod ") {
			list = &deletions
		}
		if !slices.Contains(*list, command) {
			*list = append(*list, command)
		}
	}
	if len(onNode) > 0 {
		lines = append([]string{"# As root on the node:"}, onNode...)
	}
	if len(onNode) > 0 && len(reads)+len(deletions) > 0 {
		lines = append(lines, "# Then, with kubectl:")
	}
	return slices.Concat(lines, reads, deletions)
}
