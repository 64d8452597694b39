package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

type editJSON struct {
	Time    time.Time
	Process string
	PID     int
}

type changeJSON struct {
	editJSON
	Family                       string `json:"ip_family"`
	Backend, Effect, Description string
	Frontends                    int
	Chains                       []string
}

// history is the part of /status that says what changed the rules.
type history struct {
	Changes  []changeJSON
	Families map[string]struct {
		Mismatches, Blocks []struct {
			ChangedBy *editJSON `json:"changed_by"`
		}
	}
}

// awaitChanges waits until the history has so many entries, and fails if it ever has more.
func (n *node) awaitChanges(t *testing.T, want int) (h history) {
	t.Helper()
	group{n}.await(t, func(*node) error {
		_, body := n.exporter.Get(t, "/status?format=json")
		must(t, json.Unmarshal([]byte(body), &h))
		if len(h.Changes) > want {
			t.Fatalf("want %d changes, got %+v", want, h.Changes)
		}
		if len(h.Changes) < want {
			return fmt.Errorf("want %d changes, got %+v", want, h.Changes)
		}
		return nil
	})
	return h
}

// runAs runs a command, and returns who the kernel will say wrote the rules.
func (n *node) runAs(t *testing.T, name string, args ...string) editJSON {
	t.Helper()
	cmd := n.Command(name, args...)
	must(t, n.Do(cmd.Run))
	if strings.HasSuffix(name, "-legacy") {
		return editJSON{}
	}
	// The kernel gives the id in the machine's own PID namespace, which the lab can't see.
	return editJSON{Process: name[:min(len(name), 15)]}
}

func (e editJSON) is(want editJSON) bool {
	return e.Process == want.Process && (e.PID == 0) == (want.Process == "") && time.Since(e.Time) < lab.Patience
}

func TestChanges(t *testing.T) {
	t.Parallel()
	const f = inet.IPv6
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{}), lab.ExporterOptions{StaleAfter: roomyStaleAfter})
	nodes.settle(t)

	chains, writers := map[*node]string{}, map[*node]editJSON{}
	for _, n := range nodes {
		n.awaitChanges(t, 0) // kube-proxy's own work is no change
		chains[n] = webChain(t, n, f)
		if n.backend == lab.NFTables {
			writers[n] = n.runAs(t, "nft", "flush chain ip6 kube-proxy "+chains[n])
		} else {
			writers[n] = n.runAs(t, n.backend.IPTables(f), "--wait", "-t", "nat", "-F", chains[n])
		}
	}
	for _, n := range nodes {
		h := n.awaitChanges(t, 1)
		got, by := h.Changes[0], h.Families[f.String()].Mismatches[0].ChangedBy
		if !got.is(writers[n]) || got.Effect != "broke" || got.Family != f.String() || got.Backend != string(n.backend) ||
			got.Frontends != 1 || !slices.Equal(got.Chains, []string{chains[n]}) || by == nil || *by != got.editJSON {
			t.Errorf("%s: got %+v, and a mismatch changed by %+v", n.Name, got, by)
		}
		want := fmt.Sprintf("<code>%s</code> was emptied by <code>%s</code> at ", chains[n], got.Process)
		if _, page := n.exporter.Get(t, "/status"); n.backend != lab.IPTablesLegacy && !strings.Contains(page, want) {
			t.Errorf("%s: the page lacks %q:\n%s", n.Name, want, page)
		}
	}

	// A change to the Service makes kube-proxy write its chain again.
	c.Apply(t, lab.Slice("web", f, 0, 1, 2))
	for _, n := range nodes {
		got := n.awaitChanges(t, 2).Changes[0]
		child := map[lab.Backend]editJSON{lab.NFTables: {Process: "nft"}, lab.IPTablesNFT: {Process: "ip6tables-nft-r"}}[n.backend]
		if !got.is(child) || got.Effect != "repaired" || got.Frontends != 1 {
			t.Errorf("%s: got %+v", n.Name, got)
		}
		n.exporter.Eventually(t, func() error {
			if text := n.awaitChanges(t, 2).Changes[0].Description; child.Process != "" && !strings.Contains(text, "sync of kube-proxy's") {
				return fmt.Errorf("%s: the repair is described as %q", n.Name, text)
			}
			return nil
		})
	}

	// This wipe is over in a second, and nothing asks the exporter meanwhile.
	nodes.settle(t)
	restore := nodes[:2].save(t, f)
	for _, n := range nodes[:2] {
		flushRules(t, n, f)
	}
	time.Sleep(time.Second)
	restore()
	for _, n := range nodes[:2] {
		got := n.awaitChanges(t, 4).Changes
		if got[0].Effect != "repaired" || got[1].Effect != "broke" || got[1].PID == 0 || got[1].PID == got[0].PID {
			t.Errorf("%s: got %+v", n.Name, got[:2])
		}
		if lines := strings.Count(n.exporter.Log(), `msg="Rules changed"`); lines != 4 {
			t.Errorf("%s: %d log lines for 4 changes", n.Name, lines)
		}
		if _, metrics := n.exporter.Get(t, "/metrics"); strings.Contains(metrics, `"nft"`) || strings.Contains(metrics, "ip6tables-nft") {
			t.Errorf("%s: a process's name is in a label", n.Name)
		}
	}

	n := nodes[0]
	writer := n.runAs(t, "ip6tables-nft", "-P", "FORWARD", "DROP")
	n.awaitChanges(t, 5)
	n.exporter.Eventually(t, func() error {
		blocks := n.awaitChanges(t, 5).Families[f.String()].Blocks
		if len(blocks) == 0 || blocks[0].ChangedBy == nil || !blocks[0].ChangedBy.is(writer) {
			return fmt.Errorf("want a block by %v, got %s", writer, n.status())
		}
		return nil
	})
}
