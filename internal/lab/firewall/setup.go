// Package firewall makes random firewalls, and loads them and written ones on a node with no cluster.
//
// A firewall is a list of commands, so that one which fails a test can be shrunk line by line, and pasted into a
// shell or into a test of its own:
//
//	iptables-legacy -t mangle -A PREROUTING -i eth0 -j MARK --set-mark 1
//	ip rule add fwmark 1 prohibit
//	sysctl net/ipv4/conf/all/rp_filter=1
package firewall

import (
	"slices"
	"strings"
)

// Setup is a list of commands for iptables-nft, iptables-legacy, their IPv6 siblings, nft, ipset, ip, tc and sysctl.
// A command for ip is of the node's family, and one for nft is in single quotes.
// Commands with " ; " between them count as one.
type Setup []string

// Parse returns the commands of a text, which has one on each line. One for nft lasts until its closing quote.
func Parse(text string) (s Setup) {
	quoted := false
	for line := range strings.Lines(text) {
		switch line = strings.TrimSpace(line); {
		case quoted:
			s[len(s)-1] += "\n" + line
		case line != "":
			s = append(s, line)
		}
		if strings.HasPrefix(line, "nft '") || quoted {
			quoted = !strings.HasSuffix(line, "'") || line == "nft '"
		}
	}
	return s
}

func (s Setup) String() string { return strings.Join(s, "\n") }

// Shrink returns a part of the setup that still fails, and of which no command can be left out.
func (s Setup) Shrink(fails func(Setup) bool) Setup {
	for size, shrunk := len(s)/2, false; size > 0; shrunk = false {
		for end := len(s); end > 0; end -= size {
			if rest := slices.Concat(s[:max(end-size, 0)], s[end:]); fails(rest) {
				s, shrunk = rest, true
			}
		}
		if size > 1 || !shrunk {
			size /= 2
		}
	}
	return s
}

// of returns the arguments of one program's commands.
func (s Setup) of(program string) (lines []string) {
	for _, command := range s {
		for command := range strings.SplitSeq(command, " ; ") {
			if args, ok := strings.CutPrefix(command, program+" "); ok {
				lines = append(lines, strings.Trim(args, "'"))
			}
		}
	}
	return lines
}
