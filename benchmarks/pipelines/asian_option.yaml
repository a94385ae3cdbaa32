# The price of a call on the geometric mean of a share over a year, by Monte Carlo, and its standard error.
version: 1
params: {paths: 16777216, steps: 64, spot: 100.0, strike: 100.0, interest: 0.05, volatility: 0.2}
outputs: [price, error]
nodes:
  - compute: start
    do: growth, total = zeros(paths), zeros(paths)
  - for: {step: range(steps)}
    nodes:
      - compute: step_{step}
        do: |
          growth += random.normal((interest - volatility ** 2 / 2) / steps, volatility / sqrt(steps), paths)
          total += growth
  - compute: settle
    do: |
      gain = exp(-interest) * maximum(spot * exp(total / steps) - strike, 0)
      price, error = mean(gain), std(gain) / sqrt(paths)
