package fleet

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const (
	minorFinding = `{"severity":"changes","cause":"localhost_nodeport","description":"no NodePorts on localhost"}`
	oldKernel    = `{"severity":"breaks","cause":"kernel","description":"too old"}`
	mayBreak     = `{"severity":"changes","may_break":true,"cause":"nat_order","description":"the order is open"}`
)

func firewallOf(node string) string {
	return fmt.Sprintf(`{"severity":"breaks","cause":"firewall","description":"dropped on %s\u001b[2J",`+
		`"rule":{"chain":"FORWARD"},"remedy":["only for %[1]s"]}`, node)
}

func said(code int, from string, findings ...string) outcome {
	return outcome{code: code, stdout: fmt.Appendf(nil, `{"from_mode":%q,"to_mode":"nftables","ready":%s,"findings":[%s]}`,
		from, []string{"true", "false", "null"}[code], strings.Join(findings, ","))}
}

func readinessOf(outcomes map[string]outcome) *Readiness {
	r := newReadiness()
	var nodes []*Node
	for name, o := range outcomes {
		nodes = append(nodes, &Node{Name: name, err: r.read(name, o)})
	}
	r.finish(nodes)
	return r
}

func TestPreflightGroupsNodes(t *testing.T) {
	outcomes := map[string]outcome{
		"moved": said(0, "nftables"), "kernel": said(1, "ipvs", oldKernel), "order": said(2, "iptables", mayBreak),
		"old": {code: 2, stderr: []byte(`proxyhealth_exporter: expected command but got "preflight"`)},
	}
	for i := range 4980 {
		outcomes[fmt.Sprintf("plain-%04d", i)] = said(0, "iptables", minorFinding)
	}
	for i := range 19 {
		name := fmt.Sprintf("closed-%02d", i)
		outcomes[name] = said(1, "iptables", firewallOf(name), minorFinding)
	}
	outcomes["closed-07"] = said(1, "iptables", firewallOf("closed-07"))
	r := readinessOf(outcomes)
	var text strings.Builder
	must(t, r.WriteText(&text))
	same(t, `4980 nodes are ready for nftables mode; 1 is in it already; 20 are not ready, for 2 reasons; 1 can't be told; 1 gave no answer.

Not ready: 19 nodes (closed-00, closed-01, closed-02, …)
  Breaks: Dropped on closed-00\x1b[2J. [firewall]
  For one node's Services, advice and commands: kubectl proxyhealth preflight closed-00

Not ready: 1 node (kernel)
  Breaks: Too old. [kernel]
  For one node's Services, advice and commands: kubectl proxyhealth preflight kernel

Can't tell: 1 node (order)
  May break: The order is open. [nat_order]
  For one node's Services, advice and commands: kubectl proxyhealth preflight order

No answer: 1 node (old)
  the exporter on this node is too old for preflight; upgrade it

Also on 4998 nodes (closed-00, closed-01, closed-02, …)
  Changes: No NodePorts on localhost. [localhost_nodeport]
`, text.String())
	same(t, ExitWrong, r.ExitCode())

	same(t, []string{"only for closed-03"}, r.Nodes[3].Remedy)
	groups, err := json.Marshal(r.Groups)
	must(t, err)
	if strings.Contains(string(groups), "only for") {
		t.Errorf("one node's command is given for a group: %s", groups)
	}
}

func TestOnlyAWholeAnswerIsReady(t *testing.T) {
	ready := said(0, "iptables")
	same(t, ExitOK, readinessOf(map[string]outcome{"a": ready}).ExitCode())
	for name, o := range map[string]outcome{
		"empty":         {},
		"cut":           {stdout: ready.stdout[:len(ready.stdout)-1]},
		"other JSON":    {stdout: []byte(`{"ready":true}`)},
		"killed":        {code: 137, stdout: ready.stdout},
		"code was lost": {stdout: said(1, "iptables", oldKernel).stdout},
	} {
		r := readinessOf(map[string]outcome{"a": ready, name: o})
		same(t, ExitUnknown, r.ExitCode())
		same(t, "1 node is ready for nftables mode; 1 gave no answer", r.counts())
	}
}

func TestNodesAreAskedAFewAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := make([]*Node, 100)
		for i := range nodes {
			nodes[i] = &Node{}
		}
		var asked atomic.Int32
		start, shown := time.Now(), 0
		must(t, askEach(t.Context(), nodes, pace{places: 10}, func(done, _ int) { shown = done }, func(*Node) error {
			asked.Add(1)
			time.Sleep(time.Second)
			return nil
		}))
		same(t, 10*time.Second, time.Since(start))
		same(t, [2]int{100, 100}, [2]int{shown, int(asked.Load())})
	})
}
