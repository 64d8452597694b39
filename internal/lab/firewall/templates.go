package firewall

// Each line of a table here is some tags and a template. The tags say where it may be used:
//
//	P I F O S  in prerouting, input, forward, output or postrouting; * in all five
//	N E B      in ingress, in egress, or in any hook of the bridge family
//	4 6        in one family only
//	p t        in a rule for the protocol $l; in one for TCP
//	b          on a node with a bridge
//	c          ahead of conntrack it counts as ?, since kernels differ on what it finds in a zone's template
//	?          in a case that may be unknowable
//
// A line that is there twice is drawn twice as often.

// vocabulary holds what rules are made of. No range of ports has an end among those that clients can get.
func vocabulary() words {
	return words{
		"server": "<$pod|$pod|$pod2|$remote|$tunnelled|$far|$node|$peer>",
		"addr":   "<$server|$server|$client|$outside|$second|$node2|$service|$service2|$localhost|$uplink>",
		"net":    "<$addr|$podnet|$podnet|$cluster|$services|$outsidenet|$farnet|$tunnelnet|$peernet|$wide>",
		"range":  "<$client-$pod|$pod-$remote|$outside-$node|$service-$service2|$remote-$tunnelled>",
		"own":    "<$node|$node2|$uplink|$spare>",
		"link":   "<eth0|eth0|eth1|eth2|lo|$podlink|$clientlink|$tunnel>",
		"port":   "<22|53|80|443>",
		"ports":  "<$port|$port|8472|0:79|53:443|1024:65535>",
		"span":   "<$port|$port|8472|0-79|53-443|1024-65535|{ 22, 80 }|{ 53, 400-500, 1024-65535 }>",
		"mark":   "<0|1|1|2|3>",
		"bits":   "<1/1|2/2|0/1|0/3|1/3|$mark>",
		"type":   "<LOCAL|LOCAL|UNICAST|LOCAL,ANYCAST|MULTICAST>",
		"side":   "<src|dst>",
		"end":    "<saddr|daddr>",
		"dir":    "<original|reply>",
		"not":    "<||!>",
		"ne":     "<||!=>",
		"throws": "ip route add table $table throw $cluster ; ip route add table $table throw $peernet",
		"fate":   "<accept|accept|drop|return|continue>",
	}
}

const iptablesMatches = `
*    $not -s <$net|$net|$net|$odd/$odd>
*    $not -d $net
PIF  $not -i <$link|$link|eth+|veth+>
FOS  $not -o <$link|$link|eth+|veth+>
*p   -m $l <$not --dport $ports|$not --sport $ports|--sport $ports $not --dport $ports>
*t   -m tcp $not <--syn|--tcp-flags SYN,ACK <SYN|ACK|SYN,ACK>|--tcp-flags ALL <NONE|ACK>|--tcp-option 2>
*p   -m multiport $not <--dports|--sports|--ports> <22,80|53,400:500|443,1024:65535>
*    -m iprange $not --$side-range $range
*    -m addrtype $not --$side-type $type
*6   -m addrtype $not --$side-type <UNREACHABLE|UNREACHABLE,LOCAL>
PIF  -m addrtype $not --$side-type $type --limit-iface-in
FOS  -m addrtype $not --$side-type $type --limit-iface-out
PIF  -m physdev $not <--physdev-is-in|--physdev-in veth+|--physdev-in eth0>
FS   -m physdev $not <--physdev-is-bridged|--physdev-is-out|--physdev-out veth+|--physdev-is-in>
PIF? -m physdev $not --physdev-in veth1
*    -m pkttype $not --pkt-type <unicast|broadcast|multicast>
OS?  -m owner $not <--uid-owner <0|7>|--gid-owner 0|--socket-exists>
*    -m conntrack $not --ctstate <NEW|ESTABLISHED,RELATED|INVALID|UNTRACKED|DNAT|SNAT|NEW,DNAT>
*    -m state $not --state <NEW|ESTABLISHED|INVALID|UNTRACKED,NEW>
*c   -m conntrack <|--ctstate NEW,INVALID> $not <--ctproto <tcp|udp>|--ct<orig|repl>$side $net>
*c   -m conntrack <$not --ct<orig|repl><src|dst>port $ports|--ctdir <ORIGINAL|REPLY>>
*c   -m conntrack $not --ctstatus <SEEN_REPLY|ASSURED|CONFIRMED|EXPECTED>
*    -m mark $not --mark $bits
*c   -m connmark $not --mark $bits
*    -m set $not --match-set <ips|nets|ports|both> $side
*    -m set $not --match-set <ipports|netports|links> $side,$side
*    -m set $not --match-set <triples|nettriples> $side,$side,$side
*    -m <limit --limit 1000/s --limit-burst 1000|connlimit --connlimit-<above|upto> 1000>
*p   -m recent --name <a|b> <--rsource|--rdest> <--set|--set|$not --rcheck|--update --seconds 60 --hitcount 2|--remove>
*    -m comment --comment "a comment"
*?   -m bpf --bytecode "1,6 0 0 <0|1>"
*?p  -m multiport --sports 32768:45000
`

const iptablesEarlyMatches = `P -m rpfilter <|--loose> <|--validmark> <|--accept-local> <|--invert>
P -m rpfilter <|--validmark> <|--invert>
`

const iptablesMarks = `
*  -j MARK <--set-mark $bits|--set-xmark $bits|--or-mark 2|--and-mark 1>
*  <-j ACCEPT|-j RETURN|-j LOG|>
`

const iptablesRaw = iptablesMarks + `*  -j <DROP|ACCEPT>
*  -j <NOTRACK|CT --notrack|CT --zone <1|2>>
`

const iptablesMangle = iptablesMarks + `*  -j <DROP|ACCEPT>
*  -j MARK --set-mark $mark
*  -j CONNMARK <--set-mark $bits|--save-mark|--restore-mark|--<save|restore>-mark --nfmask <1|3> --ctmask <2|3>>
`

const iptablesFilter = iptablesMarks + `*  -j <DROP|REJECT>
*  -j ACCEPT
*? -j NFQUEUE <|--queue-bypass>
`

// A destination is only translated for the ports that are served, which spares the tunnel's own packets.
const iptablesNAT = iptablesMarks + `
POp -m multiport --dports 22,53,80 -j DNAT --to-destination <$server|$[$server$]:$port>
POp -m multiport --dports 53,443 -j <REDIRECT|REDIRECT --to-ports $port|DNAT --to-destination $localhost>
POp -m multiport --dports 80,443 -m statistic --mode random --probability 0.5 -j DNAT --to-destination $server
IS  -j SNAT --to-source <$own|$own|$own|$spare-$spare2>
Sp  -j <SNAT --to-source $[$own$]:10000-30000|MASQUERADE --to-ports 10000-30000>
S   -j MASQUERADE <||--random-fully>
S   -j MASQUERADE
`

const ipsets = `
ipset create ips hash:ip family $inet && ipset add ips $addr && ipset add ips $server
ipset create nets hash:net family $inet && ipset add nets $net && ipset add nets $cluster
ipset add nets <$podnet|$pod|$tunnelnet> nomatch
ipset create ports bitmap:port range 0-1023 && ipset add ports <$port|50-100>
ipset create both list:set && ipset add both ips && ipset add both nets
ipset create ipports hash:ip,port family $inet && ipset add ipports $server,<tcp|udp>:22-80
ipset create netports hash:net,port family $inet && ipset add netports $net,<tcp|udp>:53-80
ipset add netports $cluster,tcp:$port && ipset add netports $podnet,tcp:$port <|nomatch>
ipset create links hash:net,iface family $inet && ipset add links $net,$link
ipset add links $podnet,$podlink
ipset create triples hash:ip,port,ip family $inet && ipset add triples $pod,tcp:22-80,$addr
ipset create nettriples hash:ip,port,net family $inet
ipset add nettriples $server,udp:22-80,$wide
`

// A statement is among the matches, so that tests follow it.
const nftablesMatches = `
*NEB  $ip saddr $ne <$net|$range|{ $podnet, $outside }|@addrs|@nets>
*NEB  $ip daddr $ne <$net|$range|{ $services, $far, $pod }|@addrs|@nets>
*NEB  $ip $end & $odd == $odd
*N    <iifname $ne <$link|"eth*"|{ eth0, $podlink }|@links>|iif $ne <$link|{ lo, eth1 }>>
*E    <oifname $ne <$link|"veth*"|{ eth1, $podlink }|@links>|oif $ne <$link|{ lo, eth0 }>>
*NEBp $l dport $ne <$span|@ports>
*NEBp $l sport $ne <$span|@ports>
*NEB  th <dport|sport> $ne $span
*NEBt tcp flags <syn|ack|& (syn or ack) == <syn|ack>|& (fin or syn or rst or ack) != syn|{ syn, ack }>
*NEB  $ip $end . <meta l4proto . th <dport|sport> $ne @triples|th <dport|sport> $ne @ranges>
*NEB  $ip saddr . $ip daddr $ne { $addr . $server, $client . $server }
*N    iifname . $ip saddr $ne { eth0 . $outsidenet, $podlink . $podnet }
*     fib $end type $ne <local|unicast|{ local, broadcast }>
PIF   fib $end . iif type $ne <local|unicast>
P     fib saddr <|. mark> <|. iif> oif <missing|exists|0>
F     fib saddr <|. mark> . iif oif <missing|exists|0>
I?    fib saddr <|. mark> . iif oif <missing|exists|0>
*N    meta pkttype $ne <host|broadcast|multicast>
*NEB  meta protocol $ne $ip
OS?   meta <skuid|skgid> $ne <0|7>
*     ct state $ne <new|established|invalid|untracked|{ established, related }|{ new, untracked }>
*c    ct <state established,related|status <dnat|snat|seen-reply|assured|confirmed>|status & dnat == 0>
*c    ct <direction $dir|$dir $ip $end $ne $net|zone <0|1>>
*pc   ct <$dir proto-<src|dst> $ne <$port|{ 22, 80 }>|protocol $l>
*NEB  meta mark <$ne $mark|& <1|2> <==|!=> 0|{ 1, 3 }|1-2>
*NEB  meta mark <$ne $mark|& 1 == 1>
*c    ct mark <$ne $mark|& <1|2> <==|!=> 0>
*NEB  meta mark set <$mark|meta mark or <1|2>|meta mark xor 1>
*NEB  <counter|limit rate 1000/second burst 1000 packets|limit rate over 1000/second burst 1000 packets>
*     <$ip saddr $ne @seen|add @rates { $ip saddr limit rate 1000/second burst 1000 packets }>
*NE?  meta cpu $ne 0
`

const nftablesMarks = `
*NEB  meta mark set <$mark|meta mark or 2|meta mark and 1|$ip $end map { $podnet : 1, $outsidenet : 2 }>
*c   <ct mark set <$mark|meta mark|ct mark or 1>|meta mark set ct mark>
*NEB  <accept|return|counter>
`

const nftablesActions = nftablesMarks + `*NE  <drop|drop|accept>
IFO  <reject|accept>
*NEB  <th dport vmap { 22 : $fate, 53-80 : $fate }|$ip $end vmap @fates|meta mark vmap { 0 : accept, 1 : $fate }>
*    ct state vmap { established : accept, invalid : drop, untracked : $fate }
`

const nftablesRaw = `PO <notrack|ct zone set <1|2>>
PO <notrack|ct zone set <1|2>>
`

const nftablesJumps = `
*NEB  <jump|jump|goto> $next
*NEB  <jump|goto> $next
*NE <iifname|oifname> vmap { eth0 : jump $next, $podlink : goto $next, lo : $fate }
*NEB  meta l4proto . th dport vmap { tcp . 80 : jump $next, udp . 53 : goto $next, tcp . 22 : $fate }
`

const nftablesNAT = nftablesMarks + `POp th dport { 22, 53, 80 } dnat $ip to <$server|$[$server$]:$port>
POp th dport { 53, 443 } <redirect|redirect to :$port|dnat $ip to $localhost>
PO  th dport { 80, 443 } dnat $ip to numgen random mod 2 map { 0 : $server, 1 : $server }
POp dnat $ip to th dport map { 22 : $server . $port, 443 : $server . $port }
IS  snat $ip to <$own|$own|$own|$spare-$spare2>
Sp  <snat $ip to $[$own$]:10000-30000|masquerade to :10000-30000>
S   masquerade <||fully-random>
S   masquerade
`

// No packet adds to the set "seen", since only a slow transaction could empty it again.
const nftablesSets = `
set addrs { type ipv$v_addr; elements = { $addr, $server, $server }; }
set nets { type ipv$v_addr; flags interval; elements = { <$podnet|$cluster>, <$farnet|$outside-$node> }; }
set ports { type inet_service; flags interval; elements = { <22|22-53>, <443|1024-65535> }; }
set links { type ifname; elements = { $link, $link }; }
set triples { type ipv$v_addr . inet_proto . inet_service; elements = { $server . tcp . $port, $pod . udp . $port }; }
set ranges { type ipv$v_addr . inet_service; flags interval; elements = { $net . 22-80 }; }
set seen { type ipv$v_addr; flags dynamic, timeout; }
set rates { type ipv$v_addr; flags dynamic; }
map fates { type ipv$v_addr : verdict; flags interval; elements = { $podnet : $fate, $farnet : $fate }; }
`

const routes = `
P  ip route add table $table <$farnet via <$second|$outside>|<blackhole|prohibit|unreachable|throw> $farnet>
P  ip route add table $table <$outsidenet via $second|$outside via $second|throw $outsidenet>
P  ip route add table $table <$remote via $tunnelhop dev $tunnel onlink|$tunnelled via $peer|blackhole $tunnelnet>
P  ip route add table $table <$pod dev $podlink|prohibit $pod|$secondnet via $outside>
P  ip route add table $table default via <$second|$outside> ; $throws
P? ip route add table $table $far nexthop via $outside nexthop via $second
`

const ruleTests = `
P  from $net
P  to $net
P  fwmark <1|2|1/1|2/2|3|0/1>
P  iif $link
P  <ipproto <tcp|udp>|dport <$port|22-80>|sport <$port|1024-65534>>
P? uidrange 0-0
`

const ruleActions = "<table <101|102>|table <101|102>|table <101|102>|table <101|102> suppress_prefixlength <0|24>|" +
	"goto $later|<prohibit|blackhole|unreachable|nop>>"

const settings = `
P4  sysctl net/ipv4/conf/<all|all|eth0|eth2|$podlink|$tunnel>/rp_filter=<1|1|2>
P4  sysctl net/ipv4/conf/<all|all|eth0|$podlink>/route_localnet=1
P4  sysctl net/ipv4/conf/all/<src_valid_mark|src_valid_mark|accept_local>=1
P4  sysctl net/ipv4/conf/<eth0|eth2|$podlink|$tunnel>/forwarding=<0|1>
P6  sysctl net/ipv6/conf/all/forwarding=<0|1|1|1|1|1|1|1>
P   sysctl net/netfilter/nf_conntrack_tcp_loose=<0|1>
Pb  sysctl net/bridge/bridge-nf-call-$ip<>tables=<0|1>
Pb  ip link set veth0 $off ; ip link set veth1 $off ; ip link set veth2 $off
Pb? ip link set veth1 $off <|; ip link set veth0 $off ; ip link set veth2 $off ; ip link set cni0 promisc on>
P?  tc qdisc add dev eth0 ingress && tc filter add dev eth0 ingress u32 match u32 0 0 classid 1:1
`
