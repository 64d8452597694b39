package shell

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

func TestEachWordStaysOneWord(t *testing.T) {
	words := []string{"a b'; echo escaped; '$(echo escaped)\"\n*", "", "plain\n", "[fd00::1]:80", "!", "~", "a=b,c:d", "#"}
	out, err := exec.CommandContext(t.Context(), "sh", "-c", "printf '<%s>' "+Command(words...)).CombinedOutput()
	if want := "<" + strings.Join(words, "><") + ">"; err != nil || string(out) != want {
		t.Errorf("got %q and %v, want %q", out, err, want)
	}
}

func TestThePodIsDeletedLastAndOnce(t *testing.T) {
	const restart, log = "kubectl -n n delete pod p", "kubectl -n n logs p"
	got := Script([]string{"nft a", restart}, []string{"nft b", log, restart})
	want := []string{"# As root on the node:", "nft a", "nft b", "# Then, with kubectl:", log, restart}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
