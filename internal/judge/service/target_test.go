package service

import (
	"strings"
	"testing"
)

func TestParseTarget(t *testing.T) {
	for text, want := range map[string]string{
		"shop/cart":               "shop/cart",
		"shop/udp":                "shop/udp",
		"shop/cart:443":           "shop/cart:443",
		"shop/cart:https":         "shop/cart:https",
		" 10.96.0.1:443\n":        "10.96.0.1:443", //nolint:gocritic // pasted with blanks around it
		"10.96.0.1":               "10.96.0.1",
		"10.96.0.10:53/udp":       "10.96.0.10:53/UDP",
		"[FD00:96:0::1a]:443/TCP": "[fd00:96::1a]:443/TCP",
		"[::ffff:10.96.0.1]:443":  "10.96.0.1:443",
		"":                        "error: neither namespace/name",
		"cart":                    "error: neither namespace/name",
		"cart.shop.svc:443":       "error: neither namespace/name",
		"10.96.0.1:0":             "error: neither namespace/name",
		"10.96.0.1:65536":         "error: neither namespace/name",
		"10.96.0.0/16":            "error: neither namespace/name",
		"shop/cart:":              "error: neither a port's name",
		"shop/cart:65536":         "error: neither a port's name",
		"shop/cart:\x1b[2J":       `error: "\x1b[2J" is neither`,
	} {
		target, err := ParseTarget(text)
		if problem, fails := strings.CutPrefix(want, "error: "); fails != (err != nil) ||
			fails && !strings.Contains(err.Error(), problem) || !fails && target.String() != want {
			t.Errorf("%q gives %v, %v; want %s", text, target, err, want)
		}
	}
}
