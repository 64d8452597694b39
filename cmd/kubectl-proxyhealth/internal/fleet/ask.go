package fleet

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// errInterrupted is the error of a node that had not answered, or had not been asked, when the user gave up.
var errInterrupted = errors.New("interrupted before it answered")

// pace bounds the load on the API server. Each request takes one of some places, and keeps it until it ends.
type pace struct {
	places int
	// hold, unless it is zero, is the longest that a request keeps its place. It then goes on waiting without one.
	hold time.Duration
}

// quickPace is for requests that cost a node nothing. Nodes that hang are started at 128 a second, so at most 1,280
// requests wait at once with the usual timeout.
func quickPace() pace { return pace{places: 64, hold: 500 * time.Millisecond} }

// askEach asks the nodes that have an exporter, and keeps each failure with its node. If ctx ends, those that are left
// get errInterrupted. progress is told of each answer, from one goroutine at a time. The only error is a right that the
// user lacks for them all.
func askEach(ctx context.Context, nodes []*Node, p pace, progress func(done, total int), ask func(*Node) error) error {
	asked := slices.DeleteFunc(slices.Clone(nodes), func(n *Node) bool { return n.err != nil })
	var (
		asking sync.WaitGroup
		places = make(chan struct{}, p.places)
		mu     sync.Mutex
		done   int
	)
	for _, n := range asked {
		places <- struct{}{}
		leave := sync.OnceFunc(func() { <-places })
		if ctx.Err() != nil {
			n.err = errInterrupted
			leave()
			continue
		}
		asking.Go(func() {
			defer leave()
			if p.hold > 0 {
				defer time.AfterFunc(p.hold, leave).Stop()
			}
			if n.err = ask(n); n.err != nil && ctx.Err() != nil {
				n.err = errInterrupted
			}
			mu.Lock()
			defer mu.Unlock()
			done++
			progress(done, len(asked))
		})
	}
	asking.Wait()
	if len(asked) > 0 && !slices.ContainsFunc(asked, func(n *Node) bool { return !lacksRight(n.err) }) {
		return asked[0].err
	}
	return nil
}
