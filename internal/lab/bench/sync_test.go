package main

import (
	"math"
	"testing"
)

func TestInterval(t *testing.T) {
	// The standard error is 0.7638, and the table of Student's t gives 2.571 for five degrees of freedom.
	mean, margin := interval([]float64{1, 2, 3, 4, 5, 6})
	if math.Abs(mean-3.5) > 1e-9 || math.Abs(margin/(2.571*0.7638)-1) > 0.01 {
		t.Errorf("got %v ± %v", mean, margin)
	}
}
