package fleet

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/show/terminal"
)

// Suspect is a node that the silent peers of a family point at.
type Suspect struct {
	Family string `json:"ip_family"`
	Node   string `json:"node"`
	// FoundSilentBy counts the nodes that find it silent, and FindsSilent the peers that it finds so.
	FoundSilentBy int `json:"found_silent_by"`
	FindsSilent   int `json:"finds_silent"`
}

func (s Suspect) weight() int { return s.FoundSilentBy + s.FindsSilent }

// suspects puts each silence down to the end that has a part in more of them, or to both if that is a tie. So a node
// that is cut off is named, and not the many that it finds silent, or that find it so.
func suspects(rows []*Node) []Suspect {
	all := []Suspect{}
	for _, name := range familyNames() {
		involved, blamed := map[string]*Suspect{}, map[*Suspect]bool{}
		get := func(node string) *Suspect {
			involved[node] = cmp.Or(involved[node], &Suspect{Family: name, Node: node})
			return involved[node]
		}
		for _, n := range rows {
			f := n.health.Families[name]
			for _, peer := range f.SilentPeers {
				get(n.Name).FindsSilent = f.SilentPeersTotal
				get(peer).FoundSilentBy++
			}
		}
		for _, n := range rows {
			for _, peer := range n.health.Families[name].SilentPeers {
				ends := []*Suspect{get(n.Name), get(peer)}
				for _, end := range ends {
					if end.weight() == max(ends[0].weight(), ends[1].weight()) {
						blamed[end] = true
					}
				}
			}
		}
		for s := range blamed {
			all = append(all, *s)
		}
	}
	slices.SortFunc(all, func(a, b Suspect) int {
		return cmp.Or(cmp.Compare(b.weight(), a.weight()), cmp.Compare(a.Node, b.Node), cmp.Compare(a.Family, b.Family))
	})
	return all
}

func (s *Status) writeSuspects(table io.Writer) {
	if len(s.Suspects) == 0 {
		return
	}
	fmt.Fprint(table, "\nConnections between nodes go unanswered. The evidence points at:\n")
	for _, suspect := range s.Suspects[:min(len(s.Suspects), terminal.MaxListed)] {
		var why []string
		if n := suspect.FoundSilentBy; n > 0 {
			why = append(why, terminal.Count(n, "node finds", "nodes find")+" it silent")
		}
		if n := suspect.FindsSilent; n > 0 {
			why = append(why, "it finds "+terminal.Count(n, "peer", "peers")+" silent")
		}
		fmt.Fprintf(table, "  %.253s\t%s\t%s\n", terminal.Printable(suspect.Node), suspect.Family, strings.Join(why, ", and "))
	}
	if more := len(s.Suspects) - terminal.MaxListed; more > 0 {
		fmt.Fprintf(table, "And %d more. With so many, look at the network that they share.\n", more)
	}
}
