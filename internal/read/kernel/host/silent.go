package host

import (
	"strconv"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// This file has the settings that are polled, because most of them change without an event.

// ipv4Settings is a directory of /proc/sys/net/ipv4/conf.
type ipv4Settings struct {
	rpFilter                                 int32
	acceptLocal, srcValidMark, routeLocalnet bool
}

// decodeSettings reads IFLA_INET_CONF, an array that the IPV4_DEVCONF_* of linux/ip.h index from one.
func decodeSettings(conf nlsock.Attrs) ipv4Settings {
	const rpFilter, acceptLocal, srcValidMark, routeLocalnet = 8, 23, 24, 26
	if len(conf) < 4*routeLocalnet {
		return ipv4Settings{}
	}
	at := func(n int) int32 { return int32(conf[4*(n-1) : 4*n].Native32()) }
	return ipv4Settings{at(rpFilter), at(acceptLocal) != 0, at(srcValidMark) != 0, at(routeLocalnet) != 0}
}

// apply gives a link the settings in effect, by the IN_DEV_* macros of
// https://github.com/torvalds/linux/blob/master/include/linux/inetdevice.h.
func (own ipv4Settings) apply(all ipv4Settings, l *routing.Link) {
	switch max(own.rpFilter, all.rpFilter) {
	case 0:
	case 1:
		l.RPFilter = routing.RPFilterStrict
	default:
		l.RPFilter = routing.RPFilterLoose
	}
	l.AcceptLocal = own.acceptLocal || all.acceptLocal
	l.SrcValidMark = own.srcValidMark || all.srcValidMark
	l.RouteLocalnet = own.routeLocalnet || all.routeLocalnet
}

// ipv4Setting returns zero for an interface that has gone.
func ipv4Setting(link, name string) int32 {
	text, _ := sysctl("net/ipv4/conf/" + link + "/" + name)
	value, _ := strconv.ParseInt(text, 10, 32)
	return int32(value)
}

// globals holds the settings that belong to no single interface.
type globals struct {
	all       ipv4Settings
	bridging  inet.PerFamily[bridgeNetfilter]
	strictTCP bool
}

func readGlobals() globals {
	loose, _ := sysctl("net/netfilter/nf_conntrack_tcp_loose") // absent until conntrack is loaded
	return globals{
		all: ipv4Settings{
			rpFilter:      ipv4Setting("all", "rp_filter"),
			acceptLocal:   ipv4Setting("all", "accept_local") != 0,
			srcValidMark:  ipv4Setting("all", "src_valid_mark") != 0,
			routeLocalnet: ipv4Setting("all", "route_localnet") != 0,
		},
		bridging: readBridgeNetfilter(), strictTCP: loose == "0",
	}
}

// differOnALink reports whether an interface's setting is no longer as in s. It reads files, since listing
// the interfaces would take the rtnl lock. Pods' interfaces take turns, so each is read at every second beat.
// A bridge's ports are left out: the IP layer sees their packets arrive by the bridge.
func (g globals) differOnALink(s *routing.State, beat int) bool {
	for i, l := range s.Links {
		master := s.Link(l.Master)
		if master != nil && master.Kind == "bridge" || l.PerPod && (i+beat)%2 == 0 {
			continue
		}
		differs := func(name string, onForAll, was bool) bool {
			return !onForAll && (ipv4Setting(l.Name, name) != 0) != was
		}
		if differs("accept_local", g.all.acceptLocal, l.AcceptLocal) ||
			differs("src_valid_mark", g.all.srcValidMark, l.SrcValidMark) ||
			differs("route_localnet", g.all.routeLocalnet, l.RouteLocalnet) {
			return true
		}
	}
	return false
}
