package capture

import (
	"context"
	"maps"
	"strings"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/read/kernel/nft"
	"proxyhealth_exporter/internal/show/ruletext"
)

// Evidence is a snapshot, with the rules as the kernel and its tools gave them.
type Evidence struct {
	*snapshot.Snapshot
	// NFTables may be nil.
	NFTables *nft.Saved
	// IPTables holds the text of each table, as "iptables -S" or iptables-save lists its chains and rules.
	IPTables map[ruleset.TableID]string
	// IPSets holds the sets that those rules name.
	IPSets []ruleset.IPSet
	// Status is a running exporter's /status as JSON, or empty.
	Status []byte
}

func parseListing(text string) (*iptsave.Listing, error) {
	return iptsave.ParseListing(strings.Split(strings.TrimSuffix(text, "\n"), "\n"))
}

// savedText is the [ruletext.Source] of files, for one goroutine.
type savedText struct {
	nftables *nft.Replayed
	// iptables has the tables that nobody has asked about yet, since their text is smaller than its index.
	iptables map[ruleset.TableID]string
	indexed  ruletext.Saved
}

// Chain returns a chain's rules as the file has them.
func (s *savedText) Chain(ctx context.Context, table ruleset.TableID, chain string) (ruletext.Chain, error) {
	if text, ok := s.iptables[table]; ok {
		listing, err := parseListing(text)
		if err != nil {
			return nil, err
		}
		listing.AddText(table, &s.indexed)
		delete(s.iptables, table)
	}
	if lines, _ := s.indexed.Chain(ctx, table, chain); lines != nil || s.nftables == nil {
		return lines, nil
	}
	return s.nftables.Chain(ctx, table, chain)
}

// onDemand returns an OnDemand for the same files. It must be called before Chain, which lets go of their text.
func (s *savedText) onDemand() ruleset.OnDemand {
	texts := maps.Clone(s.iptables)
	all := ruleset.FirstOf{dataplane.IPTablesOnDemand(func(id ruleset.TableID) dataplane.ChainDecoder {
		listing, err := parseListing(texts[id])
		if err != nil {
			return nil
		}
		return listing.Decoder(id)
	})}
	if s.nftables != nil {
		all = append(all, s.nftables.OnDemand)
	}
	return all
}
