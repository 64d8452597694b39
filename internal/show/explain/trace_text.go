package explain

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"proxyhealth_exporter/internal/judge/follow"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/ruletext"
	"proxyhealth_exporter/internal/show/terminal"
)

// WriteTraceText writes traces for a terminal. A Service can have many frontends, so only one of each family is shown
// rule by rule: the first that is wrong, or else unanswered, or else the first. The others get their conclusions.
func WriteTraceText(ctx context.Context, w io.Writer, all *follow.Traces, rules *ruletext.Book) error {
	p := tracePrinter{traceWords: newTraceWords(ctx, all, rules)}
	frontends := slices.Clone(all.Frontends)
	unanswered := map[*follow.Trace]int{}
	for _, traces := range frontends {
		if _, fails := p.failing(traces[len(traces)-1]); fails {
			unanswered[traces[0]] = 1
		}
	}
	slices.SortStableFunc(frontends, func(a, b []*follow.Trace) int {
		return cmp.Or(cmp.Compare(follow.Worst(b), follow.Worst(a)), cmp.Compare(unanswered[b[0]], unanswered[a[0]]))
	})
	var detailed inet.PerFamily[bool]
	var others [][]*follow.Trace
	for _, traces := range frontends {
		if f := traces[0].Family(); !detailed[f] {
			detailed[f] = true
			p.frontend(traces, true)
		} else if len(traces[0].Ends) > 0 {
			others = append(others, traces)
		}
	}
	for _, traces := range others[:min(len(others), textLimit)] {
		p.frontend(traces, false)
	}
	if more := len(others) - textLimit; more > 0 {
		p.Line("And %s; --output=json has them all.", count(more, "more frontend", "more frontends"))
	}
	if len(others) > 0 {
		p.Line("For the rules of one of these, give its address, port and protocol to --to, as they are printed above.")
	}
	for _, note := range traceNotes(all) {
		p.Line("Note: %s.", note)
	}
	_, err := io.WriteString(w, strings.TrimRight(p.String(), "\n")+"\n")
	return err
}

type tracePrinter struct {
	terminal.Printer
	*traceWords
}

func (p *tracePrinter) frontend(traces []*follow.Trace, withSteps bool) {
	t := traces[0]
	if !t.Known {
		p.Line("%s (%v)", frontendName(t.Frontend), t.Family())
	} else {
		p.Line("%s, %v %s (%v, %s)", portName(t.Owner), kindName(t), frontendName(t.Frontend), t.Family(),
			backendName(p.Report, t.Backend))
	}
	for _, group := range agreeing(traces) {
		first := group[0]
		result := [...]string{
			follow.Right: "correct", follow.Unknown: "CAN'T TELL", follow.Blocked: "BLOCKED", follow.Wrong: "WRONG",
		}[first.Result]
		if first.Result == follow.Wrong {
			result += fmt.Sprintf(" [%s]", first.Diff.Reason)
		}
		if _, fails := p.failing(first); fails && first.Result == follow.Right {
			result = "right by the rules, but UNANSWERED"
		}
		if !withSteps {
			p.Line("  From %s: %s. %s", clients(group), result, terminal.Sentence(p.conclusion(first)))
			continue
		}
		p.Line("")
		p.Line("From %s: %s", clients(group), result)
		p.Line("  %s", terminal.Sentence(p.conclusion(first)))
		(&walkPrinter{tracePrinter: p, group: group}).print()
	}
	if withSteps {
		p.endpointTable(traces)
	}
	p.Line("")
}

// agreeing groups the traces whose connections end alike, the worst first.
func agreeing(traces []*follow.Trace) (groups [][]*follow.Trace) {
	for _, t := range traces {
		i := slices.IndexFunc(groups, func(g []*follow.Trace) bool {
			u := g[0]
			return t.Result == u.Result && t.Diff.Reason == u.Diff.Reason && t.Why.Ground == u.Why.Ground &&
				t.WhyUnknown == u.WhyUnknown &&
				slices.EqualFunc(t.Ends, u.Ends, func(a, b trace.End) bool {
					return a.Endpoint == b.Endpoint && a.Share == b.Share && shapeOf(t, a) == shapeOf(u, b)
				})
		})
		if i < 0 {
			groups, i = append(groups, nil), len(groups)
		}
		groups[i] = append(groups[i], t)
	}
	slices.SortStableFunc(groups, func(a, b []*follow.Trace) int { return cmp.Compare(b[0].Result, a[0].Result) })
	return groups
}

func kindName(t *follow.Trace) string {
	if t.Direct {
		return "Endpoint"
	}
	return t.Kind.String()
}

func clientName(t *follow.Trace) string {
	return [...]string{service.FromOutside: "outside", service.FromPod: "a pod", service.FromNode: "the node"}[t.Origin]
}

// clients lists the origins, each with the address that stood for it.
func clients(group []*follow.Trace) string {
	var names []string
	for i, t := range group {
		// Where nothing tells pods from the outside, one address stands for both.
		if t.Source == service.Placeholder(t.Family()) || i > 0 && t.Source == group[i-1].Source {
			names = append(names, clientName(t))
		} else {
			names = append(names, fmt.Sprintf("%s (%v)", clientName(t), t.Source))
		}
	}
	return joinAnd(names)
}

func joinAnd(names []string) string {
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " and " + names[last]
	}
	return strings.Join(names, "")
}

// percent prints a share with up to three digits.
func percent(share float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(100*share, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64) + "%"
}
