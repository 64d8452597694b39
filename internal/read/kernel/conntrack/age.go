package conntrack

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// An entry doesn't say when it was made, unless the node has turned timestamps on. Two things date it:
//
//   - Each packet sets its timer to the timeout of its state, so what has run off tells when the last one came. See
//     https://docs.kernel.org/networking/nf_conntrack-sysctl.html.
//   - An earlier pass either saw it or didn't. That tells a new connection from an old one that is still in use, which
//     a stateful firewall lets pass when it has long stopped new ones.

const (
	// patience is how long a first packet may go without a reply. TCP sends it again after one second.
	patience = 3 * time.Second
	// statusOffload is IPS_OFFLOAD in linux/netfilter/nf_conntrack_common.h.
	statusOffload = 1 << 14
)

// tcpState is enum tcp_conntrack in linux/netfilter/nf_conntrack_tcp.h.
type tcpState uint8

const (
	synSent tcpState = iota + 1
	synReceived
	established
	finWait
	closeWait
	lastAck
	timeWait
	closed
)

// timeouts is the node's settings.
type timeouts struct {
	tcp [closed + 1]time.Duration
	// An entry gets these instead of a longer one while its data is not acknowledged, or is sent again.
	unacknowledged, retransmitting time.Duration
	// A UDP flow gets a longer one than this if it has had a reply and goes on.
	udp time.Duration
}

// readTimeouts is called for each pass, since kube-proxy changes some when it starts.
func readTimeouts() (*timeouts, error) {
	t := &timeouts{}
	for name, value := range map[string]*time.Duration{
		"tcp_timeout_syn_sent": &t.tcp[synSent], "tcp_timeout_syn_recv": &t.tcp[synReceived],
		"tcp_timeout_established": &t.tcp[established], "tcp_timeout_fin_wait": &t.tcp[finWait],
		"tcp_timeout_close_wait": &t.tcp[closeWait], "tcp_timeout_last_ack": &t.tcp[lastAck],
		"tcp_timeout_time_wait": &t.tcp[timeWait], "tcp_timeout_close": &t.tcp[closed],
		"tcp_timeout_unacknowledged": &t.unacknowledged, "tcp_timeout_max_retrans": &t.retransmitting,
		"udp_timeout": &t.udp,
	} {
		text, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_" + name)
		if err != nil {
			return nil, fmt.Errorf("read conntrack's timeouts: %w", err)
		}
		seconds, err := strconv.Atoi(strings.TrimSpace(string(text)))
		if err != nil {
			return nil, fmt.Errorf("read nf_conntrack_%s: %w", name, err)
		}
		*value = time.Duration(seconds) * time.Second
	}
	return t, nil
}

// dating dates the entries of one pass.
type dating struct {
	*timeouts
	// last is the pass before, and old the latest that is about a window ago. Either may be nil.
	last, old *sighting
	now       *sighting
}

// outcome says what an entry shows of the way to its server, and remembers the entry for later passes.
func (d *dating) outcome(e *entry) traffic.Outcome {
	if !e.isTranslated() || !traffic.NeedsAnswer(e.Protocol, e.To, e.Server) {
		return traffic.NoEvidence
	}
	if !e.has(ruleset.StatusSeenReply) {
		return d.withoutReply(e)
	}

	if e.state != timeWait && e.state != closed { // those get no more packets
		d.now.answered.add(e.id)
	}
	// undated is set where the timer was set by another timeout than that of the state.
	timeout, undated := d.udp, e.left > d.udp
	switch {
	case d.old != nil && d.old.answered.has(e.id):
		return traffic.NoEvidence
	case e.has(statusOffload):
		return traffic.Offloaded
	case e.Protocol == inet.UDP:
	case e.state < synReceived || e.state > closed:
		return traffic.NoEvidence
	default:
		short := max(d.unacknowledged, d.retransmitting)
		timeout, undated = d.tcp[e.state], e.left <= short && short < d.tcp[e.state]
	}
	if isRecent(timeout-e.left) || undated && d.old != nil {
		return traffic.Answered
	}
	return traffic.NoEvidence
}

// withoutReply judges an entry that has had no reply.
func (d *dating) withoutReply(e *entry) traffic.Outcome {
	idle := d.udp - e.left
	if e.Protocol == inet.TCP {
		idle = d.tcp[synSent] - e.left
	}
	if e.has(statusOffload) || e.Protocol == inet.TCP && e.state != synSent || !isRecent(idle) {
		return traffic.NoEvidence
	}
	d.now.wait(e.id)
	// A client that keeps asking keeps the timer full: with UDP always, and with TCP on older kernels.
	if idle > patience || d.last != nil && d.last.waiting[e.id] {
		return traffic.Unanswered
	}
	return traffic.NoEvidence
}

// isRecent takes the time that has run off a timer. It is negative for one that was set by other timeouts than these.
func isRecent(idle time.Duration) bool { return idle >= 0 && idle <= traffic.Window }
