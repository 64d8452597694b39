package nftext

import (
	"encoding/binary"
	"fmt"
	"math"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// IPTables returns the rule's line in iptables-save. It reports false for a rule that iptables-nft can't have
// written, which only nft can show.
func IPTables(r Rule) (string, bool) {
	l := iptablesLine{line: newLine(r), basic: map[string]string{}}
	native := false
	l.each(l.expression, func(string) { native = true })
	words := []string{"-A", string(r.Attrs.Find(unix.NFTA_RULE_CHAIN).Text())}
	for _, option := range []string{"-s", "-d", "-i", "-o", "-p"} {
		words = append(words, l.basic[option])
	}
	words = append(words, l.matches...)
	if text := comment(r.Attrs.Find(unix.NFTA_RULE_USERDATA)); text != "" {
		words = append(words, "-m comment --comment", quote(text))
	}
	// iptables gives every rule a counter.
	return l.finish(append(words, l.target)), l.counted && !native
}

type iptablesLine struct {
	line
	// basic holds the options that need no extension, which are printed first whatever their order in the rule.
	basic            map[string]string
	matches          []string
	target, tcpFlags string
	counted          bool
}

func (l *iptablesLine) expression(name string, data nfnl.Attrs) bool {
	switch name {
	case "counter":
		l.counted = true
	case "match":
		l.matches = append(l.matches, l.extension("-m", data, l.match))
	case "target":
		l.target = l.extension("-j", data, l.targetOptions)
	case "immediate":
		switch keyword, chain := verdict(data.Find(unix.NFTA_IMMEDIATE_DATA).Find(unix.NFTA_DATA_VERDICT)); keyword {
		case "jump", "goto":
			l.target = "-" + keyword[:1] + " " + chain
		case "accept", "drop", "return":
			l.target = "-j " + strings.ToUpper(keyword)
		default:
			return false
		}
	case "meta":
		l.target = "-j TRACE"
		return with(data, func(e *expr.Meta) bool { return e.SourceRegister && e.Key == expr.MetaKeyNFTRACE })
	case "limit":
		return with(data, func(e *expr.Limit) bool {
			l.matches = append(l.matches, join("-m limit", rate(uint64(e.Unit)*limitScale/max(e.Rate, 1), e.Burst)))
			return e.Type == expr.LimitTypePkts && !e.Over
		})
	case "cmp":
		return with(data, func(e *expr.Cmp) bool {
			parts, values := l.split(l.operand(e.Register), e.Data)
			ok := e.Op == expr.CmpOpEq || e.Op == expr.CmpOpNeq && len(parts) == 1
			for i, o := range parts {
				ok = ok && l.test(o, e.Op == expr.CmpOpNeq, values[i])
			}
			return ok
		})
	case "range":
		return with(data, func(e *expr.Range) bool {
			return l.portRange(l.operand(e.Register), e.Op == expr.CmpOpNeq, e.FromData, e.ToData)
		})
	default:
		return false
	}
	return true
}

// test words a comparison. Since 1.8.8 iptables writes these for ports, TCP flags and marks too.
func (l *iptablesLine) test(o operand, not bool, data []byte) bool {
	set := func(name, value string) bool {
		l.basic[name] = option(not, name, value)
		return true
	}
	switch p, isPrefix := prefix(o, data); {
	case !isZero(o.xor) || len(data) == 0:
		return false
	case isPrefix && o.payload != nil:
		return set("-"+o.name[len(o.name)-len("saddr"):][:1], p.String())
	case o.kind == mark && o.name == meta(unix.NFT_META_MARK).name:
		mask := uint32(math.MaxUint32)
		if o.mask != nil {
			mask = binary.NativeEndian.Uint32(o.mask)
		}
		l.matches = append(l.matches, "-m mark "+option(not, "--mark",
			masked(uint32(mark.integer(data).Uint64()), mask)))
		return true
	case o.kind == tcpFlags && o.mask != nil:
		l.tcpFlags = tcpFlagOption(not, o.mask[0], data[0])
		return l.transport("")
	case o.mask != nil:
		return false
	case o.kind == interfaceName:
		return set("-"+o.name[:1], interfacePattern(data, "+"))
	case o.kind == protocol:
		l.layer4 = data[0]
		return set("-p", protocolName(data[0]))
	}
	return l.portRange(o, not, data, data)
}

func (l *iptablesLine) portRange(o operand, not bool, from, to []byte) bool {
	_, field, _ := strings.Cut(o.name, " ")
	return (field == "sport" || field == "dport") && o.mask == nil && len(from) == 2 && len(to) == 2 &&
		l.transport(portOption(not, "--"+field, [2]uint16{binary.BigEndian.Uint16(from), binary.BigEndian.Uint16(to)}))
}

// transport adds an option to the match of the rule's protocol.
func (l *iptablesLine) transport(option string) bool {
	match, last := "-m "+protocolName(l.layer4), len(l.matches)-1
	if last < 0 || !strings.HasPrefix(l.matches[last], match) {
		l.matches, last = append(l.matches, match), last+1
	}
	// The flags are tested before the ports, and printed after them.
	l.matches[last] = join(strings.TrimSuffix(l.matches[last], " "+l.tcpFlags), option, l.tcpFlags)
	return l.layer4 != 0
}

func option(not bool, name, value string) string { return join(when(not, "!"), name, value) }

func portOption(not bool, name string, ports [2]uint16) string {
	return when(not || ports != [2]uint16{0, math.MaxUint16}, option(not, name, numbers(ports[0], ports[1], ":")))
}

// numbers prints a range, or its one number.
func numbers[N uint16 | uint32](from, to N, separator string) string {
	return fmt.Sprint(from) + when(to != from, fmt.Sprint(separator, to))
}

func masked(value, mask uint32) string {
	return fmt.Sprintf("%#x", value) + when(mask != math.MaxUint32, fmt.Sprintf("/%#x", mask))
}

func tcpFlagOption(not bool, mask, set uint8) string {
	names := func(bits uint8) string {
		if bits == 0 {
			return "NONE"
		}
		return flags(uint64(bits), ",", "FIN", "SYN", "RST", "PSH", "ACK", "URG")
	}
	return when(not || mask != 0, option(not, "--tcp-flags", names(mask)+" "+names(set)))
}

// limitScale is XT_LIMIT_SCALE: iptables keeps the time between packets in ten-thousandths of a second.
const limitScale = 10000

// rate words a limit in the shortest unit of time that shows it well.
func rate(period uint64, burst uint32) string {
	const usualBurst = 5
	period = max(period, 1)
	unit, length := "day", uint64(24*60*60*limitScale)
	for i, seconds := range []uint64{60 * 60, 60, 1} {
		shorter := seconds * limitScale
		if period > shorter || shorter/period < shorter%period {
			break
		}
		unit, length = pick(i, "hour", "min", "sec"), shorter
	}
	return join(fmt.Sprintf("--limit %d/%s", length/period, unit),
		when(burst != usualBurst, fmt.Sprint("--limit-burst ", burst)))
}

// quote prints free text as iptables-save does: bare if it is one plain word.
func quote(text string) string {
	const plain = "_-0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	if text != "" && strings.Trim(text, plain) == "" {
		return text
	}
	return `"` + strings.NewReplacer(`"`, `\"`, `\`, `\\`, `'`, `\'`).Replace(text) + `"`
}
