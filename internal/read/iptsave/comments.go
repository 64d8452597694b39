package iptsave

// LinesByComment returns a chain's lines in order, grouped by their comment, which may be empty.
func (l *Listing) LinesByComment(chain string) map[string][]string {
	lines := map[string][]string{}
	if l.chains[chain] == nil {
		return lines
	}
	for _, r := range l.chains[chain].rules {
		options, _ := splitOptions(nil, r.text) // a line that can't be split has no comment
		comment := argOf(options, "--comment")
		lines[comment] = append(lines[comment], "-A "+chain+" "+r.text)
	}
	return lines
}
