package remedy

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/verdict"
)

// TestNamesStayOneWord runs the commands in a real shell, in which each program only prints its arguments.
func TestNamesStayOneWord(t *testing.T) {
	const name = "a b'; echo escaped; '$(echo escaped)\"\n*"
	const programs = `show() { printf '<%s>' "$@"; }; nft() { show "$@"; }; sysctl() { show "$@"; }; kubectl() { show "$@"; }; `
	r := &report.Report{Node: name}
	f := &r.Families[0]
	f.Ground, f.Wrong = verdict.Overdue, []*compare.Mismatch{{}}
	for _, id := range []ruleset.TableID{{Name: name}, {Engine: ruleset.XTables, Name: "filter"}} {
		for position := range 2 {
			rule := ruleset.RuleRef{Table: id, Chain: name, Position: position}
			f.Wrong = append(f.Wrong, &compare.Mismatch{Diff: service.Diff{Culprit: rule}})
		}
	}
	f.Blocks = []compare.Block{{Block: service.Block{Cause: service.CauseForwardingOff, Setting: name}}}

	commands := For(r, f).Commands
	if len(commands) != 6 {
		t.Fatalf("got %q", commands)
	}
	for _, command := range commands {
		script := programs + strings.Replace(command, "iptables-legacy", "show", 1)
		out, err := exec.CommandContext(t.Context(), "sh", "-c", script).CombinedOutput()
		whole := strings.Contains(string(out), name) || strings.HasPrefix(command, "nft ") && strings.Contains(string(out), nftName(name))
		if err != nil || !whole || !strings.HasSuffix(string(out), ">") {
			t.Errorf("%s\ngives %v: %s", command, err, out)
		}
	}
}

func TestLaterRulesAreDeletedFirst(t *testing.T) {
	r := &report.Report{}
	f := &r.Families[0]
	f.Ground = verdict.Overdue
	for _, position := range []int{1, 3, 1} {
		rule := ruleset.RuleRef{Table: ruleset.TableID{Name: "nat"}, Chain: "PREROUTING", Position: position}
		f.Wrong = append(f.Wrong, &compare.Mismatch{Diff: service.Diff{Culprit: rule}})
	}
	plan := For(r, f)
	want := []string{"iptables-nft --wait -t nat -D PREROUTING 3", "iptables-nft --wait -t nat -D PREROUTING 1"}
	if helps := plan.RestartHelps(); !slices.Equal(plan.Commands, want) || helps == nil || *helps {
		t.Errorf("got %+v", plan)
	}
}
