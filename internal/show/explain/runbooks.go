package explain

import (
	"regexp"
	"strings"

	"proxyhealth_exporter/docs"
)

// runbook is what the manual says of one reason, cause or warning. The page carries it, since whoever reads that may
// have no way to the manual.
type runbook struct {
	Name       string
	Paragraphs []string
}

// runbooks returns the sections of docs/reasons.md, with each link reduced to its text.
func runbooks() (all []runbook) {
	text := regexp.MustCompile(`\[([^]]*)\]\([^)]*\)`).ReplaceAllString(docs.Reasons, "$1")
	for _, section := range strings.Split(text, "\n### ")[1:] {
		section, _, _ = strings.Cut(section, "\n## ")
		parts := strings.Split(strings.TrimSpace(section), "\n\n")
		b := runbook{Name: parts[0]}
		for _, paragraph := range parts[1:] {
			b.Paragraphs = append(b.Paragraphs, strings.Join(strings.Fields(paragraph), " "))
		}
		all = append(all, b)
	}
	return all
}
