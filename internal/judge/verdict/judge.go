package verdict

import (
	"slices"
	"sync"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/snapshot"
)

// MaxDefaultStaleAfter is the most that kube-proxy's sync period can raise stale-after to.
const MaxDefaultStaleAfter = 10 * time.Minute

// Settings is the operator's say in a verdict.
type Settings struct {
	StaleAfter time.Duration
	// StaleAfterFixed keeps kube-proxy's sync period from raising StaleAfter.
	StaleAfterFixed bool
	// MinReadAge is an age up to which a read counts as evidence, however short stale-after is.
	MinReadAge time.Duration
	// Ignored lists the Services that are not judged.
	Ignored []service.Name
	// Unhurried and Done are as in [compare.Input].
	Unhurried bool
	Done      <-chan struct{}
}

// Judge turns a node's snapshots into verdicts. Its results depend on nothing but
// the snapshots and answers that it has been given. It is for one goroutine.
type Judge struct {
	settings Settings
	families inet.PerFamily[familyJudge]
}

type familyJudge struct {
	comparison *compare.Comparison
	memory     memory
	// compared is set after the first comparison, and listed after the first with the API.
	compared, listed bool
}

// Result is the judgement of one snapshot.
type Result struct {
	StaleAfter time.Duration
	// StaleAfterCapped is set when kube-proxy's sync period would call for a longer one.
	StaleAfterCapped bool
	Families         inet.PerFamily[Family]
	// Ignored is as in the settings.
	Ignored []service.Name
	// Requests holds the confirmations to carry out. Each must get an answer.
	Requests []Request
	// First is set when the rules, or the API, were compared for the first time, which takes far longer than usual.
	First bool
}

// Family is one family's comparison, and the verdict on it.
type Family struct {
	compare.Summary
	Verdict
}

// NewJudge returns a Judge that has seen nothing.
func NewJudge(s Settings) *Judge {
	j := &Judge{settings: s}
	for _, f := range inet.Families() {
		j.families[f].comparison = compare.New(f, s.Ignored)
	}
	return j
}

// Unjudged returns a family of which nothing is known yet.
func Unjudged() Family {
	return Family{Summary: compare.Summary{Ruleset: compare.Ruleset{Backend: dataplane.BackendNone}}, Verdict: because(Starting)}
}

// Comparison returns a family's comparison, or nil before the first. It is for questions about the last snapshot.
func (j *Judge) Comparison(f inet.Family) *compare.Comparison {
	if !j.families[f].compared {
		return nil
	}
	return j.families[f].comparison
}

// Next judges a snapshot. answers holds those to earlier requests that came before the snapshot was taken.
func (j *Judge) Next(s *snapshot.Snapshot, answers []Answer) Result {
	r := Result{StaleAfter: j.settings.StaleAfter, Ignored: j.settings.Ignored}
	if config := s.KubeProxy.Proxy.Config; config != nil && !j.settings.StaleAfterFixed {
		// kube-proxy allows itself two periods: https://kubernetes.io/docs/reference/networking/virtual-ips/
		r.StaleAfter = max(r.StaleAfter, 2*min(config.SyncPeriod, MaxDefaultStaleAfter/2))
		r.StaleAfterCapped = config.SyncPeriod > MaxDefaultStaleAfter/2
	}

	var (
		wg       sync.WaitGroup
		requests inet.PerFamily[*Request]
	)
	for _, family := range inet.Families() {
		f := facts{Snapshot: s, family: family, staleAfter: r.StaleAfter, maxReadAge: max(r.StaleAfter, j.settings.MinReadAge)}
		if i := slices.IndexFunc(answers, func(a Answer) bool { return a.Family == family }); i >= 0 {
			f.answer = &answers[i]
		}
		fj := &j.families[family]
		judge := func() { r.Families[family], requests[family] = fj.next(f, j.settings) }
		if isReady(f) && (!fj.compared || !fj.listed && f.view() == compare.Listed) {
			r.First = true
			wg.Go(judge) // the families share nothing, and the first verdict is being waited for
		} else {
			judge()
		}
	}
	wg.Wait()
	for _, request := range requests {
		if request != nil {
			r.Requests = append(r.Requests, *request)
		}
	}
	return r
}

// isReady reports whether there is enough to compare. kube-proxy's version and settings
// and the node's addresses decide what is wanted, so their first answers are worth a short wait.
func isReady(f facts) bool {
	unread := func(r snapshot.Rules) bool { return r.Status.AsOf.IsZero() }
	return f.Saved != nil || f.KubeProxy.Status.Tried && f.HostStatus.Tried && !slices.ContainsFunc(f.Rules[f.family], unread)
}

func (fj *familyJudge) next(f facts, settings Settings) (Family, *Request) {
	fj.comparison.CatchUp(f.API.Cluster)
	if !isReady(f) {
		result := Unjudged()
		if v, found := readProblem(f); found {
			result.Verdict = v
		} else {
			result.Verdict = because(AwaitingKubeProxy)
		}
		return result, nil
	}

	in := compare.Input{
		Snapshot: f.Snapshot, StaleAfter: f.staleAfter, RulesFailed: fj.memory.rulesFailed, ViewFailed: fj.memory.viewFailed,
		Unhurried: settings.Unhurried, Done: settings.Done,
	}
	if q := fj.memory.confirmation.asked; q != nil && f.answer != nil && f.answer.Err == nil {
		in.Confirmed = &compare.Confirmation{Service: q.service, At: q.at}
	}
	result := Family{Summary: fj.comparison.Compare(in)}
	fj.compared, fj.listed, f.Summary = true, fj.listed || f.view() == compare.Listed, &result.Summary

	var request *Request
	result.Verdict, fj.memory, request = decide(fj.memory, f)
	return result, request
}
