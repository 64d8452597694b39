// Package host reads the node's addresses, routes and forwarding settings.
//
// It lists interfaces, addresses, routing rules, routes and fixed neighbours into a [routing.State] for
// each family. Nothing is listed again until rtnetlink sends an event, or one of the few settings that
// send none is seen to differ. Whatever is unchanged keeps its pointer.
//
// For the spans of a [network.Stack], the routes' prefixes cut the address space into pieces that are
// each routed alike, and the kernel is asked about one address of each piece under a changed route.
//
// The messages are decoded here because the libraries either can't ask for the route of an
// arriving packet, or list each network card's virtual functions while they hold the kernel's rtnl lock.
package host

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
	"proxyhealth_exporter/internal/read/poll"
	"proxyhealth_exporter/internal/read/source"
)

const (
	deadline = 20 * time.Second
	// restFactor holds the reads to 0.5% of a core while routes keep changing.
	restFactor = 200
	// eventQueue is small because one event, or the loss of one, says all that is needed.
	eventQueue = 4 << 10
)

// Poller keeps a [network.Host] current.
type Poller struct {
	loop *poll.Loop[*network.Host]
	node func() *service.Node
	wake source.Bell

	// These belong to Run.
	events, neighbourEvents *nlsock.Conn
	// beats counts the looks for changes.
	beats int
	// current is set while no event has come since the last whole read.
	current bool
	// lastNode and globals are the inputs of that read that send no events.
	lastNode *service.Node
	globals  globals
}

// New returns a Poller that looks for changes at each beat, and rests for at most maxRest after a costly read.
// node gives the Node, or nil while that is unknown. notify must not block, and is called when the result changes.
func New(beat, maxRest time.Duration, node func() *service.Node, notify func()) *Poller {
	p := &Poller{node: node, wake: source.NewBell()}
	p.loop = poll.New(poll.Options[*network.Host]{
		Read: p.read, Deadline: deadline, Notify: notify, Wake: p.wake,
		Changed: func(before, after *network.Host) bool { return before != after },
		Rest: func(r poll.Round) time.Duration {
			return poll.ByCost(r.CPU, restFactor, source.NextBeat(beat), maxRest)
		},
	})
	return p
}

// Read reads the network of the calling thread's namespace once. node may be nil.
func Read(ctx context.Context, node *service.Node) (*network.Host, error) {
	p := &Poller{lastNode: node, globals: readGlobals()}
	return p.readAll(ctx, nil)
}

// Latest returns the latest read. Its Value is nil until one has worked.
func (p *Poller) Latest() poll.Result[*network.Host] { return p.loop.Latest() }

// NodeChanged has the next read made at once. Every trace depends on the Node's pod ranges,
// so a read that came only after the first comparison would have that made twice.
func (p *Poller) NodeChanged() { p.wake.Ring() }

// Run polls until ctx ends.
func (p *Poller) Run(ctx context.Context) {
	defer p.hangUp()
	p.loop.Run(ctx)
}

func (p *Poller) hangUp() {
	if p.events != nil {
		p.events.Close()
	}
	if p.neighbourEvents != nil {
		p.neighbourEvents.Close()
	}
	p.events, p.neighbourEvents, p.current = nil, nil, false
}

func (p *Poller) read(ctx context.Context, last *network.Host) (*network.Host, error) {
	changed, err := p.drain(ctx, last)
	if err != nil {
		p.hangUp()
		return nil, fmt.Errorf("follow changes to routes: %w", err)
	}
	p.beats++
	node, globals := p.node(), readGlobals()
	if p.current && !changed && globals == p.globals && reflect.DeepEqual(node, p.lastNode) &&
		!globals.differOnALink(routingOf(last, inet.IPv4), p.beats) {
		return last, nil
	}
	p.lastNode, p.globals = node, globals
	h, err := p.readAll(ctx, last)
	p.current = err == nil
	if errors.Is(err, nlsock.ErrInterrupted) && last != nil {
		return nil, poll.ErrSkipped // as while kube-proxy binds thousands of addresses
	}
	return h, err
}

// drain reports whether an event has come. It subscribes before the first read, so that no change falls between.
func (p *Poller) drain(ctx context.Context, last *network.Host) (changed bool, err error) {
	if p.events != nil {
		changed, err = p.events.Drain()
		moved, errNeighbours := p.neighbourEvents.DrainFor(func(m nlsock.Message) bool {
			return changesNeighbours(m, last)
		})
		return changed || moved, errors.Join(err, errNeighbours)
	}
	if p.neighbourEvents, err = followNeighbours(context.WithoutCancel(ctx)); err != nil {
		return false, err
	}
	if p.events, err = nlsock.Dial(context.WithoutCancel(ctx), unix.NETLINK_ROUTE); err != nil {
		return false, err
	}
	for _, group := range []uint32{
		unix.RTNLGRP_LINK, unix.RTNLGRP_TC,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV4_NETCONF,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE, unix.RTNLGRP_IPV6_NETCONF,
	} {
		if err := p.events.Subscribe(group, eventQueue); err != nil {
			return false, err
		}
	}
	_ = p.events.Subscribe(unix.RTNLGRP_NEXTHOP, eventQueue) // Linux has it from 5.3
	return true, nil
}

// readAll keeps every pointer of last whose value is unchanged.
func (p *Poller) readAll(ctx context.Context, last *network.Host) (*network.Host, error) {
	conn, err := nlsock.Dial(ctx, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open rtnetlink: %w", err)
	}
	defer conn.Close()
	links, err := listLinks(conn)
	if err != nil {
		return nil, err
	}
	var stacks inet.PerFamily[*network.Stack]
	for _, f := range inet.Families() {
		if stacks[f], err = p.readStack(ctx, conn, f, links, last); err != nil {
			return nil, fmt.Errorf("%v: %w", f, err)
		}
		if reflect.DeepEqual(stacks[f], last.Of(f)) {
			stacks[f] = last.Of(f)
		}
	}
	h := &network.Host{IPv4: stacks[inet.IPv4], IPv6: stacks[inet.IPv6], Replacement: links.replacement()}
	if last != nil && *h == *last {
		return last, nil
	}
	return h, nil
}

// routingOf returns a family's state, or an empty one.
func routingOf(h *network.Host, f inet.Family) *routing.State {
	if s := h.Of(f); s != nil && s.Routing != nil {
		return s.Routing
	}
	return &routing.State{}
}

func (p *Poller) readStack(
	ctx context.Context, conn *nlsock.Conn, f inet.Family, l links, last *network.Host,
) (*network.Stack, error) {
	if disabled(f) {
		return &network.Stack{Disabled: true}, nil
	}
	v := &view{conn: conn, family: f, links: l, globals: p.globals, last: routingOf(last, f)}
	if p.lastNode != nil {
		v.node = *p.lastNode
	}
	if err := v.list(ctx); err != nil {
		return nil, err
	}
	s := &network.Stack{GlobalForwardingOff: v.forwardingOff[netconfAll]}
	s.Own, s.Bound = v.ownAndBound()
	v.findEntrances(s)
	s.Routing = v.routing()
	return s, nil
}
