package verdict

import (
	"errors"
	"math/rand/v2"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/source"
)

// spell is the ticks from one up to another. The zero value is empty.
type spell struct{ from, until int }

func (s spell) has(tick int) bool { return s.from <= tick && tick < s.until }

// clock turns ticks into times.
type clock struct{ staleAfter time.Duration }

func (c clock) at(tick int) time.Time {
	return time.Unix(1_000_000, 0).Add(time.Duration(tick) * c.staleAfter / limit)
}

// kernelReader is a model of a poller. A read shows the kernel as it was when the read began.
type kernelReader struct {
	gap, takes int
	// While it fails it says so, and while it is silent it doesn't.
	fails, silent spell

	began, ends int
	seen        states
	// asOf is the tick of the last read that was delivered.
	asOf  int
	rules snapshot.Rules
}

// step reports whether the reader has news.
func (k *kernelReader) step(c clock, tick int, kernel []states) (news bool) {
	if tick < k.ends || k.silent.has(tick) {
		return false
	}
	status := &k.rules.Status
	if status.Tried, status.Err = true, nil; k.fails.has(tick) {
		status.Err = errors.New("the read failed")
	} else {
		k.asOf, status.AsOf = k.began, c.at(k.began)
		if news = k.rules.Tables == nil || kernel[k.began] != k.seen; news {
			var last *ruleset.Table
			if k.rules.Tables != nil {
				last = k.rules.Tables[0]
			}
			k.seen = kernel[k.began]
			k.rules.Tables, k.rules.Changed = []*ruleset.Table{tableOf(k.seen, last)}, c.at(tick)
		}
	}
	k.began = tick + k.gap
	k.ends = k.began + k.takes
	return news
}

// apiReader is a model of the watch. It delivers nothing during an outage, which it takes a while to notice.
type apiReader struct {
	delay, notices int
	outage         spell

	// asOf is the last tick whose changes have been delivered.
	asOf int
	view snapshot.API
	log  service.Log
	// judged is the length of the log at the last verdict.
	judged int
}

func (a *apiReader) step(c clock, tick int, api []states) (news bool) {
	if a.outage.has(tick) {
		if tick >= a.outage.from+a.notices {
			a.view.BehindSince = c.at(a.asOf)
		}
		return false
	}
	for a.view.BehindSince = (time.Time{}); a.asOf < tick-a.delay; a.asOf++ {
		a.deliver(c.at(tick), api[a.asOf], api[a.asOf+1])
	}
	return a.log.Len() > a.judged
}

func (a *apiReader) deliver(at time.Time, from, to states) {
	for i := range from {
		if from[i] == to[i] {
			continue
		}
		for _, change := range changesOf(i, from[i], to[i]) {
			change.At = at
			a.log.Apply(change)
		}
	}
}

// confirmer is a model of the API's answers to confirmations.
type confirmer struct {
	slowest int
	fails   spell

	pending     *Request
	asked, ends int
	requests    int
}

func (c *confirmer) ask(r *rand.Rand, tick int, request Request) {
	c.pending, c.asked, c.ends, c.requests = &request, tick, tick+between(r, 1, c.slowest), c.requests+1
}

func (c *confirmer) step(tick int, api *apiReader) []Answer {
	if c.pending == nil || tick < c.ends {
		return nil
	}
	answer := Answer{Request: *c.pending}
	if c.pending = nil; c.fails.has(tick) || api.asOf < c.asked {
		answer.Err = errors.New("the confirmation failed")
	}
	return []Answer{answer}
}

// exporter is a real [Judge] behind the model readers.
type exporter struct {
	clock
	kernel  kernelReader
	api     apiReader
	confirm confirmer
	judge   *Judge
	family  Family
}

// newExporter returns one whose readers work, though they may be slow within what the live ones promise.
func newExporter(r *rand.Rand, staleAfter time.Duration, first states) *exporter {
	e := &exporter{
		clock:   clock{staleAfter},
		kernel:  kernelReader{gap: between(r, 1, limit/4), takes: r.IntN(limit / 10)},
		api:     apiReader{delay: r.IntN(2), view: snapshot.API{Given: true, Synced: true}},
		confirm: confirmer{slowest: between(r, 1, limit/3)},
		judge:   NewJudge(Settings{StaleAfter: staleAfter, StaleAfterFixed: true}),
	}
	e.kernel.rules = snapshot.Rules{Source: source.Legacy, Backends: []dataplane.Backend{dataplane.BackendLegacy}}
	e.api.log.Apply(service.Change{Node: &service.Node{}})
	e.api.deliver(e.at(0), states{}, first)
	return e
}

// spoil makes some of the readers slow, failing or silent for a while.
func (e *exporter) spoil(r *rand.Rand, ticks int) {
	some := func() spell {
		from := r.IntN(ticks)
		return spell{from, from + between(r, 1, 5*limit)}
	}
	for _, fault := range []func(){
		func() { e.kernel.gap, e.kernel.takes = between(r, 1, 2*limit), r.IntN(limit) },
		func() { e.kernel.fails = some() },
		func() { e.kernel.silent = some() },
		func() { e.api.outage, e.api.notices = some(), r.IntN(limit/2) },
		func() { e.confirm.slowest = between(r, limit/3, 4*limit) },
		func() { e.confirm.fails = some() },
	} {
		if r.IntN(3) == 0 {
			fault()
		}
	}
}

// beat is how many ticks pass between verdicts when there is no news.
const beat = 4

// step moves on to a tick.
func (e *exporter) step(r *rand.Rand, tick int, api, kernel []states) {
	kernelNews, apiNews := e.kernel.step(e.clock, tick, kernel), e.api.step(e.clock, tick, api)
	answers := e.confirm.step(tick, &e.api)
	if !kernelNews && !apiNews && answers == nil && tick%beat != 0 {
		return
	}
	up := source.Status{Tried: true, AsOf: e.at(tick)}
	e.api.view.Cluster = e.api.log.Cluster()
	s := &snapshot.Snapshot{At: e.at(tick), API: e.api.view, HostStatus: up}
	s.KubeProxy.Status, s.Rules[inet.IPv4] = up, []snapshot.Rules{e.kernel.rules}
	s.Rules[inet.IPv6] = []snapshot.Rules{{}} // never read, so that only IPv4 costs anything
	result := e.judge.Next(s, answers)
	e.family, e.api.judged = result.Families[inet.IPv4], e.api.log.Len()
	for _, request := range result.Requests {
		e.confirm.ask(r, tick, request)
	}
}
