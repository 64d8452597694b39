package compare

import "proxyhealth_exporter/internal/judge/service"

// shared returns ask with a memory. A Service port's external addresses have one want and, unless a rule tells them
// apart, one row. So a port with 50 of them is compared once, not 50 times.
func shared[T any](ask func(service.Question, service.Site) T, site service.Site) func(service.Question) T {
	type key struct {
		want                         *service.Want
		actual                       *service.Actual
		declared, unhooked, leftover bool
	}
	known := map[key]T{}
	return func(q service.Question) T {
		if len(q.Wants) != 1 || !q.Wants[0].Kind.External() {
			return ask(q, site)
		}
		k := key{q.Wants[0], q.Actual, q.Declared, q.Unhooked, q.Leftover}
		answer, ok := known[k]
		if !ok {
			answer = ask(q, site)
			known[k] = answer
		}
		return answer
	}
}
