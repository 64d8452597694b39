package netfilter_test

import (
	"fmt"
	"os"
	"strconv"
	"sync"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/firewall"
	"proxyhealth_exporter/internal/lab/gen"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// tally counts what the random firewalls have tested.
type tally struct {
	sync.Mutex
	rulesets, connections, completed, undecided int
	// decided counts, for each kind of term and action, the rules with it that acted on a connection with one fate.
	decided map[string]int
}

func (c *tally) count(tr *trial) {
	c.Lock()
	defer c.Unlock()
	c.connections++
	if tr.real.Fate == lab.Answered {
		c.completed++
	}
	if len(tr.undecided) > 0 {
		c.undecided++
		return
	}
	for i := range tr.result.Steps {
		if s := &tr.result.Steps[i]; s.Rule() != nil && s.Basis != netfilter.Guess {
			c.decided[kindOf(s.Rule().Action)]++
			for _, term := range s.Rule().Terms {
				c.decided[kindOf(term)]++
			}
		}
	}
}

func kindOf(part any) string {
	if test, ok := part.(ruleset.FieldIn); ok {
		return fmt.Sprint("field ", test.Field)
	}
	return fmt.Sprintf("%T", part)
}

func TestRandomFirewalls(t *testing.T) {
	first, count := gen.Seed(t), uint64(300)
	if lab.Long() {
		count = 20_000
	}
	if n, err := strconv.ParseUint(os.Getenv("LAB_RULESETS"), 10, 64); err == nil {
		count = n
	}
	counts := &tally{decided: map[string]int{}}
	var wg sync.WaitGroup
	for _, layout := range firewall.Layouts() {
		// These mostly wait for the kernel, so all run at once, however few processors there are.
		wg.Go(func() {
			t.Run(layout.String(), func(t *testing.T) {
				const mostFailures = 4
				n, calls, failures := firewall.NewNode(t, layout), layout.Calls(), 0
				for seed := first; seed < first+count && failures < mostFailures; seed++ {
					if firewall.LayoutOf(seed) == layout && !agrees(t, n, seed, firewall.Random(seed, calls), counts) {
						failures++
					}
				}
			})
		})
	}
	wg.Wait()
	t.Logf("%d rulesets, %d connections, %d completed, %d undecided",
		counts.rulesets, counts.connections, counts.completed, counts.undecided)
	if t.Failed() || count < 300 {
		return
	}
	if counts.completed < counts.connections/3 || counts.completed > 2*counts.connections/3 {
		t.Errorf("about half of the connections should complete")
	}
	for _, part := range everyKind() {
		if counts.decided[kindOf(part)] == 0 {
			t.Errorf("no %s decided anything", kindOf(part))
		}
	}
}

func everyKind() []any {
	kinds := []any{
		ruleset.AddrIn{}, ruleset.AddrBetween{}, ruleset.AddrLocal{}, ruleset.FamilyIs{}, ruleset.ProtocolIs{},
		ruleset.PortIn{}, ruleset.PortAmong{}, ruleset.StateIn{}, &ruleset.FieldBetween{}, &ruleset.AnyOf{},
		ruleset.ReversePath{}, ruleset.Ordinary{}, ruleset.MarkIs{}, ruleset.OnInterface{}, ruleset.FromBridge{},
		ruleset.OnBridgePort{}, &ruleset.InSet{}, ruleset.InIPSet{}, ruleset.Chance{}, ruleset.Recall{},
		ruleset.Remember{}, ruleset.SetMark{}, ruleset.Assign{}, &ruleset.AssignFromMap{}, ruleset.Track{},
		ruleset.Accept, ruleset.Jump(""), ruleset.Goto(""), ruleset.DNAT{}, ruleset.SNAT{}, &ruleset.Dispatch{},
		&ruleset.Pick{},
	}
	for _, f := range []ruleset.Field{
		ruleset.FieldSrcPort, ruleset.FieldTCPFlags, ruleset.FieldPacketType, ruleset.FieldDirection,
		ruleset.FieldOriginalPort, ruleset.FieldOriginalSrcPort, ruleset.FieldReplyPort, ruleset.FieldReplySrcPort,
		ruleset.FieldZone, ruleset.FieldConnMark, ruleset.FieldStatus, ruleset.FieldDstType, ruleset.FieldSrcType,
		ruleset.FieldDstTypeOnIn, ruleset.FieldSrcTypeOnIn,
	} {
		kinds = append(kinds, ruleset.FieldIn{Field: f})
	}
	return kinds
}

// agrees tries one case. If the evaluator is wrong, it reports the fewest commands that show that.
func agrees(t *testing.T, n *firewall.Node, seed uint64, c firewall.Case, counts *tally) bool {
	fromText := seed%5 == 0
	wrong := func(tr *trial) bool {
		return tr.contradicted() || len(tr.undecided) > 0 && len(c.Unknowable) == 0
	}
	if err := n.Load(c.Setup); err != nil {
		t.Errorf("%s=%d: %v", gen.SeedEnv, seed, err)
		return false
	}
	var failed []firewall.Call
	var report string
	try(t, n, c.Calls, fromText, func(tr *trial) {
		counts.count(tr)
		if failed == nil && wrong(tr) {
			failed, report = []firewall.Call{tr.Call}, tr.String()
		}
	})
	counts.Lock()
	counts.rulesets++
	counts.Unlock()
	if failed == nil {
		return true
	}
	least := c.Setup.Shrink(func(s firewall.Setup) (fails bool) {
		if n.Load(s) != nil { // it lacks a chain or a set
			return false
		}
		try(t, n, failed, fromText, func(tr *trial) {
			if fails = wrong(tr); fails {
				report = tr.String()
			}
		})
		return fails
	})
	t.Errorf("%s=%d, from text: %t\n%v\n%s", gen.SeedEnv, seed, fromText, least, report)
	return false
}
