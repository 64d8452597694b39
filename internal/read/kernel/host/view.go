package host

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// maxObjects bounds each list. It is far above a route for each node and Service, and far below the Internet's table.
const maxObjects = 100_000

var errTooMany = fmt.Errorf("there are more than %d", maxObjects)

// view is one family's part of one read.
type view struct {
	conn    *nlsock.Conn
	family  inet.Family
	node    service.Node
	globals globals
	// last is the previous read's state, or an empty one.
	last *routing.State

	state routing.State
	links links
	// addresses holds the [reachable] ones.
	addresses     []address
	forwardingOff map[ifindex]bool
	// podLinks holds the interfaces that each lead to one pod.
	podLinks map[ifindex]bool
}

func (v *view) list(ctx context.Context) (err error) {
	if v.state.Addresses, err = listAddresses(v.conn, v.family); err != nil {
		return err
	}
	v.addresses = reachable(v.state.Addresses)
	if v.forwardingOff, err = listForwardingOff(v.conn, v.family, v.links); err != nil {
		return err
	}
	if v.state.Rules, err = listRules(v.conn, v.family); err != nil {
		return fmt.Errorf("list routing rules: %w", err)
	}
	v.state.Routes, err = listRoutes(ctx, v.conn, v.family, len(v.last.Routes))
	v.state.TooManyRoutes = errors.Is(err, errTooMany)
	if err != nil && !v.state.TooManyRoutes {
		return fmt.Errorf("list routes: %w", err)
	}
	if v.state.Neighbours, err = listNeighbours(v.conn, v.family, v.links); err != nil {
		return fmt.Errorf("list neighbours: %w", err)
	}
	return nil
}

// routing completes the state. It shares each unchanged list with the last state, and is that state if all are.
func (v *view) routing() *routing.State {
	s := v.state
	s.StrictTCP = v.globals.strictTCP
	s.Links = keep(v.last.Links, v.routingLinks(), deepEqual)
	s.Rules = keep(v.last.Rules, s.Rules, deepEqual)
	s.Addresses = keep(v.last.Addresses, s.Addresses, equal)
	s.Neighbours = keep(v.last.Neighbours, s.Neighbours, equal)
	s.Routes = keep(v.last.Routes, s.Routes, func(a, b routing.Route) bool { return a.Equal(&b) })
	if deepEqual(&s, v.last) {
		return v.last
	}
	return &s
}

// keep returns last if it equals next, and otherwise next without much spare room.
func keep[T any](last, next []T, same func(a, b T) bool) []T {
	switch {
	case slices.EqualFunc(last, next, same):
		return last
	case cap(next) > len(next)+len(next)/8:
		return append([]T(nil), next...)
	}
	return next
}

func equal[T comparable](a, b T) bool { return a == b }

func deepEqual[T any](a, b T) bool { return reflect.DeepEqual(a, b) }

// Offsets in struct rtmsg and struct fib_rule_hdr.
const (
	headDstLen = 1
	headSrcLen = 2
	headTOS    = 3
	headScope  = 6
	headType   = 7
	headFlags  = 8
)
