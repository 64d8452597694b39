package compare

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Ruleset describes kube-proxy's rules in the kernel.
type Ruleset struct {
	// Backend is none while kube-proxy has no rules in the family, and Judged is then the one that should have them.
	Backend, Judged dataplane.Backend
	// Leftovers lists the other backends that hold rules of kube-proxy's.
	Leftovers []dataplane.Backend
	// Tables has the backend's tables, from the time that they were first seen.
	Tables []TableSize
	// Generation counts the changes in effect to the Service rules.
	Generation   uint64
	RulesChanged time.Time
	// AsOf is the time up to which the rules have been read. Ages are counted to it.
	AsOf time.Time
	all  []*ruleset.Table
}

// Table returns any program's table as it was compared, or nil.
func (r *Ruleset) Table(id ruleset.TableID) *ruleset.Table { return findTable(r.all, id) }

// AllTables returns those of every program. The slice must not be changed.
func (r *Ruleset) AllTables() []*ruleset.Table { return r.all }

// Tool returns the backend whose tool shows any program's table.
func (r *Ruleset) Tool(id ruleset.TableID) dataplane.Backend { return dataplane.ToolAmong(r.all, id) }

func findTable(tables []*ruleset.Table, id ruleset.TableID) *ruleset.Table {
	if i := slices.IndexFunc(tables, func(t *ruleset.Table) bool { return t.ID == id }); i >= 0 {
		return tables[i]
	}
	return nil
}

// TableSize is the size of kube-proxy's part of a table.
type TableSize struct {
	ID ruleset.TableID
	trace.Size
	// Written counts the rules that kube-proxy has written to it since start-up.
	Written uint64
}

func (k *kernel) ruleset(p *pass) Ruleset {
	r := Ruleset{
		Backend: dataplane.BackendNone, Judged: k.primary,
		Generation: k.generation, RulesChanged: k.changedAt, all: k.tables,
	}
	if k.inUse().Present() {
		r.Backend = k.primary
	}
	for _, b := range dataplane.Backends() {
		if b != k.primary && k.installs[b] != nil {
			r.Leftovers = append(r.Leftovers, b)
		}
	}
	if k.seen && k.primary != dataplane.BackendIPVS {
		r.Tables = k.tableSizes(p)
	}
	// While no backend has rules, they could appear in any.
	r.AsOf = p.At
	for _, reader := range p.Rules[k.family] {
		holds := r.Backend == dataplane.BackendNone || slices.Contains(reader.Backends, r.Backend)
		if p.Saved == nil && holds && !reader.Status.Absent() {
			r.AsOf = earlier(r.AsOf, reader.Status.AsOf)
		}
	}
	return r
}

func (k *kernel) tableSizes(p *pass) []TableSize {
	// kube-proxy leaves one filter chain to the kubelet, unless it serves NodePorts on 127.0.0.1.
	config := p.KubeProxy.Proxy.Config
	kubeletsChain := k.family == inet.IPv6 || config != nil && config.NoLocalhostNodePorts
	primary, written := k.inUse(), p.RulesOf(k.family, k.primary).Written
	var sizes []TableSize
	for i, id := range k.primary.Tables(k.family) {
		size := primary.census[i].Size
		if id.Name == dataplane.FilterTable && kubeletsChain {
			kubelet := trace.SizeOf(primary.KubeletChain())
			size.Chains, size.Rules = size.Chains-kubelet.Chains, size.Rules-kubelet.Rules
		}
		sizes = append(sizes, TableSize{id, size, written[id]})
	}
	return sizes
}
