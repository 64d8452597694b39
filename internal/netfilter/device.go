package netfilter

import (
	"slices"
	"strings"

	"proxyhealth_exporter/internal/node/routing"
)

// onDevice runs the ingress or egress chains that are attached to an interface or, with ports, to one of its ports.
// Which port a packet takes isn't known.
func (w *walk) onDevice(stages []stage, f *flow, device Interface, ports bool, next onward) {
	for i := range stages {
		runs := w.attached(&stages[i], device, ports)
		if runs == No {
			continue
		}
		rest := func(w *walk, f *flow) { w.onDevice(stages[i+1:], f, device, ports, next) }
		if runs == Maybe {
			const what = "the interface that the chain is attached to"
			fork, past := w.record.newFork(), w.flows.copy(f)
			w.guess(past, what, fork, false)
			rest(w, past)
			w.guess(f, what, fork, true)
		}
		w.hook(stages[i:i+1], f, rest)
		return
	}
	next(w, f)
}

func (w *walk) attached(s *stage, device Interface, ports bool) Answer {
	named := func(i Interface) (answer Answer) {
		for name := range strings.FieldsSeq(s.chain.Chain.Base.Devices) {
			name, prefix := strings.CutSuffix(name, "*")
			answer = max(answer, w.chains.hasName(i, name, prefix))
		}
		return answer
	}
	isPort := func(l routing.Link) bool { return l.Master == device.Link.Index }
	switch {
	case !ports:
		return named(device)
	case device.Link == nil || !slices.ContainsFunc(w.state.Links, isPort):
		return No
	}
	return w.ofEveryPort(device.Link, named)
}
